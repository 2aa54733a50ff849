"""What a pipeline returns in a worker when its picture is to be made on the GPU."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from batchwell.augment.cpu.execution import result_of
from batchwell.augment.gpu.form import Form
from batchwell.augment.gpu.misuse import NO_MEMORY, batch_deferral, used_as_picture
from batchwell.augment.plan import Plan, different_shapes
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
        """For these plans, whose results together have `form`."""
        placeholder = torch_private.tensor_without_values(cls, form.shape, form.dtype, NO_MEMORY)
        placeholder.plans, placeholder.form, placeholder.is_required = plans, form, is_required
        return placeholder

    def continued(self) -> Any:
        """As the input of another step."""
        if self.form.batch_shape:
            return self  # which the step rejects, as it would any batch
        if self.cpu_result is not None:
            return self.cpu_result
        return self.plans[0]

    def resolved(self, use: str) -> torch.Tensor:
        """Its values, made on the CPU. `use` names what needs them, for the error under "gpu"."""
        if self.is_required:
            raise used_as_picture(use)
        if self.cpu_result is None:
            self.cpu_result = self._made_on_cpu()
        return self.cpu_result

    def become_tensor(self) -> None:
        """Turn into the CPU's result in place, for whoever holds it."""
        torch.utils.swap_tensors(self, copy.copy(self.resolved("become_tensor")))

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        use = _name_of(function)
        args, kwargs = replace_within((args, kwargs or {}), is_placeholder, lambda each: each.resolved(use))
        return function(*args, **kwargs)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]  # for what skips the hook above

    def as_subclass(self, cls: Any) -> Any:
        """A use like any other, but one that torch does not send through the hooks above."""
        return self.resolved("as_subclass").as_subclass(cls)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # It is unpickled as a plain tensor: the first item of this list.
        return operator.getitem, ([self.resolved("pickle")], 0)

    def __copy__(self) -> torch.Tensor:
        if self.is_required:
            return self  # nothing can change it
        return copy.copy(self.resolved("copy"))  # which shares its values, as any tensor's copy does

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
    """As a function, for `replace_within`."""
    return isinstance(item, Placeholder)


def _collate(batch: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Placeholders of one form become one placeholder. With anything else among them, the CPU makes all."""
    first = batch[0]
    is_deferring = batch_deferral() is not None  # a dataset may have kept them from another loader's pass
    if is_deferring and all(is_placeholder(each) and each.cpu_result is None for each in batch):
        for row, each in enumerate(batch):
            if each.form.picture_shape != first.form.picture_shape:
                raise different_shapes("entry 0", first.form.shape, f"entry {row}", each.form.shape)
        if all(each.form == first.form for each in batch):
            form = first.form._replace(batch_shape=(len(batch), *first.form.batch_shape))
            return Placeholder.of([plan for each in batch for plan in each.plans], form, first.is_required)
    use = "stacked with pictures of another kind, or by a loader that works on the CPU"
    tensors = replace_within(list(batch), is_placeholder, lambda each: each.resolved(use))
    return torch_private.collate(tensors, collate_fn_map=collate_fn_map)


def _name_of(function: Callable[..., Any]) -> str:
    if getattr(function, "__name__", "") == "__get__":  # an attribute such as `shape` is being read
        function = getattr(function, "__self__", function)
    return str(getattr(function, "__name__", function))


torch_private.collate_table[Placeholder] = _collate
