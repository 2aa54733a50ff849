import pytest
from torch.utils.data import default_collate

from batchwell.storage.fields import Fields
from tests.support import assert_same

COLUMNS = {"size": [1, 2], "name": ["a", "b"]}


@pytest.mark.parametrize(
    ("written", "samples"),
    [
        ("name", ["a", "b"]),
        (["name"], [("a",), ("b",)]),
        (("size", "name"), [(1, "a"), (2, "b")]),
        ({"n": "name", 0: "size"}, [{"n": "a", 0: 1}, {"n": "b", 0: 2}]),
    ],
)
def test_samples_take_the_form_of_the_fields_and_collate_as_in_torch(written, samples):
    fields = Fields.of(written)
    columns = [COLUMNS[name] for name in fields.names]
    assert [fields.sample(values) for values in zip(*columns, strict=True)] == samples
    assert_same(fields.batch([fields.collate(column) for column in columns]), default_collate(samples))


def test_an_option_is_given_by_key_or_by_name():
    fields = Fields.of({"x": "image", "y": "label", "z": "depth"})
    assert fields.option_for_each("axis", 2, 0) == [2, 2, 2]
    assert fields.option_for_each("axis", {"x": 1, "depth": -1}, 0) == [1, 0, -1]
    with pytest.raises(ValueError, match="axis names 'w', which is not one of the fields"):
        fields.option_for_each("axis", {"w": 1}, 0)


@pytest.mark.parametrize("written", [[], {}, ["a", 3]])
def test_what_names_no_fields_is_refused(written):
    with pytest.raises(ValueError, match="fields must be"):
        Fields.of(written)
