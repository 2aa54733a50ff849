"""Whole batches through Subset, ConcatDataset and Indexed are those of reading each sample."""

import h5py
import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, default_collate, random_split

from batchwell import DataError, DataLoader, Indexed, augment, events, hdf5, images, rng
from batchwell.base.wrappers import Leaves
from testdata.events import random_events, write_recording
from testdata.hdf5 import damage_chunk, numbers, write
from testdata.images import MEAN, STD, write_folder
from tests.support import assert_same


def one_by_one(samples):
    """A collate_fn of the user's, under which no source fills a batch."""
    return default_collate(samples)


def batches(dataset, **options):
    return list(DataLoader(dataset, batch_size=16, shuffle=True, seed=3, **options))


def forbid_single_reads(monkeypatch, *kinds):
    for kind in kinds:
        monkeypatch.setattr(kind, "_transformed", lambda *_: pytest.fail("a sample was read by itself"))


def rows(folder, seed, dtype="f4", width=5, transform=None, fields=("x", "y", "name"), **options):
    values = {"x": numbers((20, width), dtype, seed), "y": numbers(20, "i2", seed)}
    values["name"] = np.array([b"%d-%02d" % (seed, row) for row in range(20)])
    return hdf5.Rows(write(folder / f"{seed}.h5", values, **options), fields, transform=transform)


def keyed(folder, seed, **options):
    values = {f"{key}/x": numbers(3, seed=100 * seed + key) for key in range(20)}
    return hdf5.Keyed(write(folder / f"{seed}.h5", values, **options))


def pictures(folder, seed, transform):
    return images.Folder(write_folder(folder / str(seed), size=(40 + seed, 50)), transform=transform)


def windows(folder, seed):
    path = write_recording(folder / f"{seed}.h5", random_events(500, 20_000, 6, 8, seed))
    return events.Windows(path, 1000, transform=events.VoxelGrid(2, 6, 8))


CROPS = augment.Compose([augment.RandomResizedCrop(8), augment.Normalize(MEAN, STD)])
PARTS = {
    "contiguous rows": rows,
    "rows stored in different ways": lambda folder, seed: rows(
        folder, seed, ["<f4", ">f4", "<f4"][seed], compression=[None, None, "gzip"][seed]
    ),
    "rows of differently named fields": lambda folder, seed: rows(
        folder, seed, fields=["x", "/y" if seed else "y", "name"]
    ),
    "keys": lambda folder, seed: keyed(folder, seed, compression="gzip" if seed else None),
    "pictures": lambda folder, seed: pictures(folder, seed, CROPS),
    "windows": windows,
}
WRAPPINGS = [
    lambda a, b, c: a + b + c,
    lambda a, b, c: ConcatDataset([a, b, a]),
    lambda a, b, c: random_split(a + b + c, [0.9, 0.1], torch.Generator().manual_seed(0))[0],
    lambda a, b, c: Indexed(Subset(Indexed(a + b), np.arange(20, dtype=np.int32)[::-1])),
    lambda a, b, c: Indexed(Subset(a, torch.arange(9))) + Subset(Indexed(b + c), range(3, 23)),
]


@pytest.mark.parametrize("kind", PARTS)
def test_wrapped_sources_fill_the_batches_that_their_samples_make(tmp_path, monkeypatch, kind):
    parts = [PARTS[kind](tmp_path, seed) for seed in range(3)]
    datasets = [wrap(*parts) for wrap in WRAPPINGS[:4]]
    expected = [batches(dataset, collate_fn=one_by_one, drop_last=True) for dataset in datasets]
    forbid_single_reads(monkeypatch, type(parts[0]))
    assert_same([batches(dataset, drop_last=True) for dataset in datasets], expected)
    assert_same(batches(datasets[0], drop_last=True, num_workers=1), expected[0])


def outcome(dataset, **options):
    try:
        return batches(dataset, **options)
    except Exception as error:
        return type(error), str(error).splitlines()[0]


def with_draws(sample):
    return sample[0], rng().random(), torch.rand(())


@pytest.mark.parametrize(
    "build",
    [
        lambda at: rows(at, 0) + rows(at, 1, "f8"),
        lambda at: rows(at, 0, "i2") + rows(at, 1, "f4"),
        lambda at: rows(at, 0) + rows(at, 1, width=6),
        lambda at: rows(at, 0) + rows(at, 1, fields=["x", "y"]),
        lambda at: rows(at, 0, fields={"a": "x", "b": "y"}) + rows(at, 1, fields={"b": "y", "a": "x"}),
        lambda at: rows(at, 0, fields="x") + Indexed(rows(at, 1, fields="x")),
        lambda at: rows(at, 0, fields={"x": "x"}, width=3) + keyed(at, 1),
        lambda at: rows(at, 0, transform=with_draws) + rows(at, 1, transform=with_draws),
        lambda at: rows(at, 0, fields="x", transform=np.negative) + rows(at, 1, fields="x"),
        lambda at: rows(at, 0, fields="y") + [np.int16(7)] * 9,
        lambda at: pictures(at, 0, CROPS) + pictures(at, 1, augment.Compose([augment.CenterCrop(8), CROPS])),
        lambda at: Subset(rows(at, 0) + rows(at, 1), [-1, 3, -40, 25]),
        lambda at: Subset(rows(at, 0) + rows(at, 1), [3, 40]),
        lambda at: Indexed(Subset(rows(at, 0), range(9))) + Subset(Indexed(rows(at, 1)), range(3, 19)),
    ],
)
def test_parts_that_differ_give_what_default_collate_makes_of_their_samples(tmp_path, build):
    dataset = build(tmp_path)
    ours, expected = outcome(dataset), outcome(dataset, collate_fn=one_by_one)
    if isinstance(expected, list) and isinstance(expected[0], dict):
        ours, expected = ([sorted(batch.items()) for batch in each] for each in (ours, expected))
    assert_same(ours, expected)


@pytest.mark.parametrize("kind", ["rows", "keys"])
def test_a_bad_sample_in_a_later_part_is_named(tmp_path, kind):
    if kind == "rows":
        paths = [
            write(tmp_path / f"{n}.h5", {"x": numbers((20, 64))}, chunks=(1, 64), compression=4) for n in "ab"
        ]
        damage_chunk(paths[1], "x", 7)
        dataset, name = hdf5.Rows(paths[0], "x") + hdf5.Rows(paths[1], "x"), "b.h5, row 7"
    else:
        values = {f"{key:02}": numbers(64) for key in range(20)}
        paths = [write(tmp_path / f"{n}.h5", values, compression=4) for n in "ab"]
        damage_chunk(paths[1], "07")
        dataset, name = hdf5.Keyed(paths[0]) + hdf5.Keyed(paths[1]), "b.h5, key 07"
    with pytest.raises(DataError) as caught:
        batches(dataset)
    told = "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert "sample 27" in told and name in told


def test_a_part_whose_file_has_changed_is_refused(tmp_path):
    dataset = rows(tmp_path, 0, fields="x") + rows(tmp_path, 1, fields="x")
    with h5py.File(tmp_path / "1.h5", "r+") as file:
        file["x"][3] = -1
    with pytest.raises(DataError, match=r"1\.h5.*has changed"):
        batches(dataset)


@pytest.mark.parametrize("wrap", WRAPPINGS)
def test_indices_resolve_to_the_leaves_that_hold_them(wrap):
    class Letters(torch.utils.data.Dataset):
        def __init__(self, letter):
            self.letter = letter

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return f"{self.letter}{int(index)}"

    def innermost(sample):
        return sample if isinstance(sample, str) else innermost(sample[0])

    dataset = wrap(*map(Letters, "abc"))
    indices = np.random.default_rng(0).integers(len(dataset), size=50).tolist()
    found = {}
    for leaf, places, own in Leaves(dataset).resolve(indices):
        found.update(zip(places.tolist(), map(leaf.__getitem__, own), strict=True))
    assert found == {row: innermost(dataset[index]) for row, index in enumerate(indices)}
    assert Leaves(dataset).resolve(["key"]) is None
    assert Leaves(dataset).resolve([len(dataset)]) is None
