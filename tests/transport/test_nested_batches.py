"""Replacing things inside a nested batch."""

import collections
import dataclasses
import types

import pytest
import torch

from batchwell.transport.nested_batches import replace_within

Pair = collections.namedtuple("Pair", "image label")


@dataclasses.dataclass(frozen=True)
class Frozen:
    image: torch.Tensor


class OneSlot:
    __slots__ = "image"

    def __init__(self, image):
        self.image = image


class PrivateSlot:
    __slots__ = ("__image", "unset")

    def __init__(self, image):
        self.__image = image

    @property
    def image(self):
        return self.__image


HOLDERS = {
    "list": (lambda image: [image], lambda held: held[0]),
    "tuple": (lambda image: (image,), lambda held: held[0]),
    "named tuple": (lambda image: Pair(image, 1), lambda held: held.image),
    "dict": (lambda image: {"image": image}, lambda held: held["image"]),
    "read-only mapping": (lambda image: types.MappingProxyType({0: image}), lambda held: held[0]),
    "frozen dataclass": (Frozen, lambda held: held.image),
    "one slot": (OneSlot, lambda held: held.image),
    "private slot": (PrivateSlot, lambda held: held.image),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_target_is_replaced_in_a_copy_of_its_holder(holder):
    hold, image_in = HOLDERS[holder]
    batch = hold(torch.tensor(1))
    result = replace_within(batch, torch.is_tensor, torch.neg)
    assert type(result) is type(batch)
    assert (image_in(batch), image_in(result)) == (1, -1)


def test_what_holds_no_target_is_not_copied():
    names = ["a", {"b": 1}]
    assert replace_within([torch.tensor(1), names], torch.is_tensor, torch.neg)[1] is names
