"""The errors for code that cannot work with placeholders. No sample is to blame for them."""

from __future__ import annotations

import traceback

from batchwell.base.offload import Deferral
from batchwell.base.scope import running_scope

NO_MEMORY = "a placeholder from transform_on= has no memory that could be shared; clone() it first"
"""What torch says to compiled code that asks for a placeholder's address, such as `to_dlpack`."""
_NOT_AN_ARRAY = (
    "ArrayPlaceholder",  # most libraries name the type that they reject
    "is not a numpy array",  # OpenCV
    "does not implement Python buffer protocol",  # torch.frombuffer
)


def misuse(message: str) -> TypeError:
    """An error to raise. The running batch notes it, so that no `except` or `on_error` can hide it."""
    error = TypeError(message)
    deferral = batch_deferral()
    if deferral is not None and deferral.misuse is None:
        deferral.misuse = error
    return error


def used_as_picture(use: str) -> TypeError:
    """`use` names what needed the values."""
    if batch_deferral() is None:
        return TypeError(
            f'Under transform_on="gpu" a pipeline returns a placeholder, which was kept and later used as a '
            f"picture ({use}). Have a cache or a stream's state hold the files' bytes instead, or let "
            'transform_on="auto" make such pictures on the CPU.'
        )
    return misuse(
        f'Under transform_on="gpu" a pipeline returns a placeholder, which was used as a picture ({use}). '
        "Return it from __getitem__ as it is and leave stacking to default_collate. "
        'Work on the pictures in batch_transform=, or let transform_on="auto" make these on the CPU.'
    )


def out_of_reach() -> TypeError:
    """For a placeholder that lies where the search of a batch does not go."""
    return misuse(
        'Under transform_on="gpu" a pipeline returns a placeholder, which lies where no picture can be put '
        "in its place, such as in a deque, an object array or a closure. Return it in a tuple, a list, a "
        'mapping or an attribute, or let transform_on="auto" make these on the CPU.'
    )


def rejects_placeholder(error: Exception, has_given_arrays: bool) -> bool:
    """Whether a library raised it on being given one.

    Compiled code checks types and takes addresses without calling a placeholder, so only the message tells.
    """
    messages = "".join(traceback.format_exception(error, limit=0))  # with those of its causes
    if NO_MEMORY in messages:
        return True
    return has_given_arrays and any(symptom in messages for symptom in _NOT_AN_ARRAY)


def batch_deferral() -> Deferral | None:
    """That of the batch which this thread is making."""
    scope = running_scope()
    if scope is None:
        return None
    return scope.deferral
