"""What a pipeline returns in a worker when its picture is to be made on the GPU."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from batchwell.augment.cpu.columns import different_shapes
from batchwell.augment.cpu.execution import result_of
from batchwell.augment.gpu.form import Form
from batchwell.augment.plan import Plan
from batchwell.base.scope import running_scope
from batchwell.libraries import torch_private
from batchwell.transport.nested_batches import replace_within


class Placeholder(torch.Tensor):
    """Stands for the result of one plan, or for those of several stacked.

    It is a Tensor with no values, because libraries pass over what is not one: torchvision's transforms
    would hand it back unchanged. Any use but collation has the CPU make the values, or is an error.
    """

    plans: list[Plan]
    form: Form
    is_required: bool
    """Whether it must be made on the GPU."""
    cpu_result: torch.Tensor | None = None
    """Once there is one, it is what the placeholder stands for: it may have been changed in place."""

    @classmethod
    def of(cls, plans: list[Plan], form: Form, is_required: bool) -> Placeholder:
        placeholder = torch_private.tensor_without_values(cls, form.shape, form.dtype)
        placeholder.plans, placeholder.form, placeholder.is_required = plans, form, is_required
        return placeholder

    def continued(self) -> Any:
        """As the input of another step."""
        return self if self.form.batch_shape else self.plans[0]

    def resolved(self, use: str) -> torch.Tensor:
        if self.is_required:
            raise misuse(
                f'Under transform_on="gpu" a pipeline returns a placeholder, which was used as a picture '
                f"({use}). Return it from __getitem__ as it is and leave stacking to default_collate. "
                'Work on the pictures in batch_transform=, or let transform_on="auto" make these on the CPU.'
            )
        if self.cpu_result is None:
            self.cpu_result = self._made_on_cpu()
        return self.cpu_result

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        use = _name_of(function)
        args, kwargs = replace_within((args, kwargs or {}), is_placeholder, lambda each: each.resolved(use))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # for what skips the hook above

    def as_subclass(self, cls: Any) -> Any:
        return self.resolved("as_subclass").as_subclass(cls)

    def __getattr__(self, name: str) -> Any:
        """A Tensor lacks `name`, but an array may have it."""
        if self.form.dtype is torch.uint8 and self.is_required and hasattr(np.ndarray, name):
            self.resolved(name)
        raise AttributeError(f"'Tensor' object has no attribute {name!r}")

    def __reduce_ex__(self, protocol: Any) -> Any:
        return operator.getitem, ([self.resolved("pickle")], 0)

    def __copy__(self) -> torch.Tensor:
        return self.__deepcopy__({})

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        if self.cpu_result is not None:
            return copy.deepcopy(self.cpu_result, memo)
        return Placeholder.of(self.plans, self.form, self.is_required)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<batchwell placeholder for {self.form.shape} {self.form.dtype}>"

    def _made_on_cpu(self) -> torch.Tensor:
        if not self.form.batch_shape:
            return torch.as_tensor(result_of(self.plans[0]), device="cpu")
        result = self.form.empty(torch.device("cpu"))
        for place, plan in zip(result.view(-1, *self.form.picture_shape), self.plans, strict=True):
            place.copy_(torch.as_tensor(result_of(plan), device="cpu"))
        return result


def is_placeholder(item: Any) -> bool:
    return isinstance(item, Placeholder)


def misuse(message: str) -> TypeError:
    """An error to raise. The running batch notes it, so that no `except` or `on_error` can hide it."""
    error = TypeError(message)
    scope = running_scope()
    if scope is not None and scope.deferral is not None:
        scope.deferral.misuse = scope.deferral.misuse or error
    return error


def _collate(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    first = batch[0]
    if all(is_placeholder(each) and each.cpu_result is None for each in batch):
        for each in batch:
            if each.form.picture_shape != first.form.picture_shape:
                raise different_shapes(first.form.picture_shape, each.form.picture_shape)
        if all(each.form == first.form for each in batch):
            form = first.form._replace(batch_shape=(len(batch), *first.form.batch_shape))
            return Placeholder.of([plan for each in batch for plan in each.plans], form, first.is_required)
    use = "stacked with pictures of another kind"
    tensors = replace_within(list(batch), is_placeholder, lambda each: each.resolved(use))
    return torch_private.collate(tensors, collate_fn_map=collate_fn_map)


def _name_of(function: Callable[..., Any]) -> str:
    is_attribute = getattr(function, "__name__", "") == "__get__"
    named = getattr(function, "__self__", function) if is_attribute else function
    return str(getattr(named, "__name__", named))


torch_private.collate_table[Placeholder] = _collate
