"""Calling libjpeg without a C compiler.

libjpeg reports an error by calling a function that must not return. So each call is made from compiled code
that has set a jump point, and that function jumps back to it. No Python frame lies in between.
"""

from __future__ import annotations

from typing import Any

from batchwell.libraries.compiled import callback, cgutils, compiled, intrinsic, ir, numba

FAILED = -1
JUMP_BUFFER_BYTES = 1024  # more than any jmp_buf. It lies right before the decoder's structure
_word = numba.intp
_WORD, _INT = ir.IntType(64), ir.IntType(32)


@intrinsic
def _set_jump(typing_context: Any, buffer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(_INT, [_WORD]), "_setjmp")
        function.attributes.add("returns_twice")
        return builder.call(function, arguments)

    return numba.int32(_word), generate


@intrinsic
def _call_address(typing_context: Any, function: Any, first: Any, second: Any, third: Any) -> Any:
    """All arguments travel in registers, so a function that takes fewer or narrower ones can be called."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_INT, [_WORD] * 3).as_pointer()
        return builder.call(builder.inttoptr(arguments[0], kind), arguments[1:])

    return numba.uint32(_word, _word, _word, _word), generate


_long_jump = numba.types.ExternalFunction("_longjmp", numba.void(_word, numba.int32))


@callback(numba.void(_word))
def jump_back(decoder: int) -> None:
    """libjpeg's `error_exit`: back to the `call` that is running."""
    _long_jump(decoder - JUMP_BUFFER_BYTES, 1)


@callback(numba.void(_word))
def stay_silent(decoder: int) -> None:
    """libjpeg's `output_message`, which would print to stderr."""


@compiled(_word(_word, _word, _word, _word))
def call(function: int, decoder: int, second: int, third: int) -> Any:
    """`function(decoder, second, third)` as an unsigned int, or FAILED."""
    if _set_jump(decoder - JUMP_BUFFER_BYTES):
        return FAILED
    return _call_address(function, decoder, second, third)


@compiled(_word(_word, _word, _word, _word))
def call_for_all_rows(function: int, decoder: int, row_pointers: int, count: int) -> Any:
    """`jpeg_read_scanlines` gives a row or two at a time. Returns `count`, or FAILED."""
    if _set_jump(decoder - JUMP_BUFFER_BYTES):
        return FAILED
    done = 0
    while done < count:
        more = _call_address(function, decoder, row_pointers + 8 * done, count - done)
        if not more:
            return FAILED
        done += more
    return done
