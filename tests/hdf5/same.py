"""Strict comparison of what h5py, torch and batchwell return."""

import h5py
import numpy as np
import torch
from torch.utils.data import default_collate

from batchwell.base.source import BatchRequest


def assert_same(ours, expected, types=True):
    if types:
        assert type(ours) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_same(ours.numpy(), expected.numpy())
    elif isinstance(expected, np.ndarray | np.generic):
        assert ours.shape == expected.shape
        assert not types or ours.dtype == expected.dtype
        if expected.dtype.names:
            for name in expected.dtype.names:
                assert_same(ours[name], expected[name], types)
        elif expected.dtype == object:
            assert_same(list(ours.flat), list(expected.flat), types)
        else:
            np.testing.assert_array_equal(ours, expected)
    elif isinstance(expected, dict):
        assert list(ours) == list(expected)
        assert_same(list(ours.values()), list(expected.values()), types)
    elif isinstance(expected, list | tuple):
        for pair in zip(ours, expected, strict=True):
            assert_same(*pair, types)
    elif isinstance(expected, h5py.Reference):
        assert bool(ours) == bool(expected)
    else:
        assert ours == expected


def batch_of(source, indices):
    return source.read_batch(BatchRequest(np.array(indices, np.int64)))


def assert_batch_is_collated_samples(source, indices):
    assert_same(batch_of(source, indices), default_collate([source[index] for index in indices]))
