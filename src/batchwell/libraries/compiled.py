"""Loops compiled by Numba. Only the parts whose extra brings Numba import this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from batchwell.libraries.extras import require

numba = require("numba", "images")
ir = require("llvmlite.ir", "images")
cgutils = require("numba.core.cgutils", "images")
intrinsic: Callable[[Any], Any] = require("numba.extending", "images").intrinsic


def compiled(signature: Any = None, **options: Any) -> Callable[[Any], Any]:
    """Compiles at import, or loads the code from disk: workers inherit it, and no sample waits for it.

    With no signature, that happens at the first call with each kind of arguments.
    """
    return _cached(numba.njit, signature, nogil=True, error_model="numpy", **options)


def callback(signature: Any) -> Callable[[Any], Any]:
    """A function that C can call, at `.address`."""
    return _cached(numba.cfunc, signature)


def helper(function: Any) -> Any:
    """A part of compiled functions, compiled with them."""
    return numba.njit(function, inline="always", error_model="numpy")


def read_only(dtype: Any, axes: int, layout: str = "C") -> Any:
    """The type of an argument that may be read-only. Layout "A" takes any strides."""
    return numba.types.Array(dtype, axes, layout, readonly=True)


@intrinsic
def pointer_at(typing_context: Any, address: Any) -> Any:
    """The bytes at an address, to be indexed with no checks."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.CPointer(numba.uint8)(numba.intp), generate


def _cached(compiler: Any, signature: Any, **options: Any) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        try:
            return compiler(signature, cache=True, **options)(function)
        except (RuntimeError, OSError):  # no writable folder for the code, or a full disk
            return compiler(signature, **options)(function)

    return decorate
