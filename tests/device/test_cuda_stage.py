"""`device=` for CUDA: on the GPU where there is one, and with stand-ins for CUDA's calls everywhere."""

import collections
import gc
import threading
import time
import weakref

import numpy as np
import pytest
import torch

from batchwell import DataLoader
from batchwell.device import cuda
from batchwell.libraries import torch_private
from tests.stand_in_gpu import needs_cuda
from tests.support import run_python, wait_until, write_script

Pair = collections.namedtuple("Pair", "values label")
WIDTH = 20_000  # wide enough to stay in the slot


def rows(samples):
    return torch.tensor(samples)[:, None].repeat(1, WIDTH)


def pair(samples):
    return Pair(rows(samples), torch.tensor(samples))


class MovesItself:
    """As PyG's and Hugging Face's batches do. `kept` stays on the host, like a PackedSequence's sizes."""

    watch = staticmethod(lambda tensor: None)

    def __init__(self, values, kept):
        self.values, self.kept = values, kept

    def to(self, device):
        self.watch(self.values)
        return MovesItself(self.values.to(device, non_blocking=True), self.kept)


def moves_itself(samples):
    return MovesItself(rows(samples), rows(samples))


def with_array(samples):
    return rows(samples), rows(samples).numpy()


def also_out_of_reach(samples):
    values = rows(samples)
    return values, collections.deque([values])


def first_values(batches):
    return [value for batch in batches for value in batch[:, 0].tolist()]


@pytest.mark.parametrize("workers", [0, 2])
def test_kept_batches_are_right(gpu, workers):
    batches = list(DataLoader(range(120), 2, num_workers=workers, collate_fn=pair, device=gpu.device))
    assert all(torch.equal(batch.values.cpu(), rows(batch.label.tolist())) for batch in batches)
    assert first_values(batch.values for batch in batches) == list(range(120))
    assert {batch.values.device.type for batch in batches} == {torch.device(gpu.device).type}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("is_cuda", [False, True])
def test_a_dropped_batch_is_freed_without_the_cycle_collector(gpu, workers, is_cuda):
    device = gpu.device if is_cuda else "meta"
    gc.disable()
    try:
        loader = DataLoader(range(100), 2, num_workers=workers, collate_fn=pair, device=device)
        earlier = []
        for batch in loader:
            wait_until(lambda: all(reference() is None for reference in earlier), seconds=5)
            earlier.append(weakref.ref(batch.values))
    finally:
        gc.enable()


def test_each_slot_is_pinned_once_and_unpinned_at_the_end(stand_in):
    options = {"num_workers": 2, "prefetch_factor": 2, "collate_fn": pair, "device": stand_in.device}
    assert len(list(DataLoader(range(400), 2, **options))) == 200
    assert 0 < stand_in.registrations <= 12
    assert not stand_in.pinned


def test_batches_that_grow_are_pinned_to_their_end(stand_in):
    def growing(samples):
        return torch.full((10_000 + 3_000 * samples[0],), samples[0])

    batches = DataLoader(range(40), num_workers=1, collate_fn=growing, device=stand_in.device)
    assert all(torch.equal(batch, growing([number])) for number, batch in enumerate(batches))


@pytest.mark.parametrize(
    ("collate", "host_part"),
    [
        (moves_itself, lambda batch: batch.kept),
        (with_array, lambda batch: torch.from_numpy(batch[1])),
        (also_out_of_reach, lambda batch: batch[1][0]),
    ],
)
def test_the_loop_never_holds_a_view_of_memory_that_we_pin(gpu, collate, host_part, monkeypatch):
    def require_unpinned(tensor):
        assert not (gpu.is_pinned(tensor.data_ptr()) if hasattr(gpu, "is_pinned") else tensor.is_pinned())

    def sometimes(samples):  # so that the slots are pinned by the time that it matters
        return collate(samples) if samples[0] >= 40 else (rows(samples), rows(samples))

    monkeypatch.setattr(MovesItself, "watch", staticmethod(require_unpinned))
    seen = []
    for step, batch in enumerate(
        DataLoader(range(80), 2, num_workers=2, collate_fn=sometimes, device=gpu.device)
    ):
        if step >= 20:
            require_unpinned(host_part(batch))
            seen.append(host_part(batch).to(gpu.device, non_blocking=True, copy=True))
    assert first_values(seen) == list(range(40, 80))


def test_where_memory_cannot_be_pinned_batches_are_copied_without(stand_in):
    stand_in.allows_pinning = False
    batches = DataLoader(range(60), 2, num_workers=2, collate_fn=rows, device=stand_in.device)
    assert first_values(batches) == list(range(60))
    assert stand_in.registrations == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_every_copy_is_made_on_a_side_stream_and_handed_over(stand_in, workers):
    class Watched(torch.Tensor):
        streams = []  # noqa: RUF012

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to:
                cls.streams.append(stand_in.running.stream)
            return super().__torch_function__(function, types, args, kwargs)

    def collate(samples):
        return rows(samples), MovesItself(rows(samples).as_subclass(Watched), None)

    batches = list(DataLoader(range(6), 2, num_workers=workers, collate_fn=collate, device=stand_in.device))
    assert len(Watched.streams) == 3 and None not in Watched.streams
    assert {id(each) for plain, own in batches for each in (plain, own.values)} <= stand_in.handed_over


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


@pytest.mark.parametrize("option", ["device", "pin_memory"])
def test_a_batch_that_cannot_be_opened_raises_at_its_own_turn(gpu, option, monkeypatch):
    monkeypatch.setattr(torch_private, "can_pin", lambda: True)
    options = {option: gpu.device if option == "device" else True}
    batches = iter(
        DataLoader([0, Unloadable(), 2], None, num_workers=1, collate_fn=lambda one: one, **options)
    )
    time.sleep(0.3)  # so that the second has arrived when the first is asked for
    assert next(batches) == 0
    with pytest.raises(ValueError, match="not a number"):
        next(batches)
    assert next(batches) == 2


def test_the_pinning_thread_uses_one_torch_thread_and_leaves_the_trainers_alone(monkeypatch):
    monkeypatch.setattr(torch_private, "can_pin", lambda: True)
    monkeypatch.setattr(torch_private, "pin", lambda batch: (torch.get_num_threads(), threading.get_ident()))
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        (count, thread), *_ = DataLoader(range(4), num_workers=1, pin_memory=True)
        assert count == 1 and thread != threading.get_ident() and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)


def test_a_thread_goes_on_iterating_after_the_main_thread_has_returned(tmp_path):
    script = """
        import threading, types
        import pytest, torch
        from batchwell import DataLoader
        from batchwell.device import cuda
        from batchwell.libraries import torch_private
        from tests.stand_in_gpu import StandInGpu

        register = cuda.register
        patch = pytest.MonkeyPatch()
        gpu = StandInGpu(patch)
        patch.setattr(torch_private, "can_pin", lambda: True)
        patch.setattr(torch_private, "pin", lambda batch: batch)
        patch.setattr(torch.cuda, "cudart", lambda: types.SimpleNamespace(cudaHostRegister=lambda *_: 0))
        options = [{"device": gpu.device}, {"pin_memory": True}]
        passes = [iter(DataLoader(range(20), num_workers=1, **each)) for each in options]
        firsts = [next(batches) for batches in passes]
        unfinished = iter(DataLoader(range(20), num_workers=1, device=gpu.device))  # must not delay the exit
        next(unfinished)

        def train():
            threading.main_thread().join()
            print(*(int(sum(batches)) for batches in passes), register(gpu.device, 0, 0))

        threading.Thread(target=train).start()
    """
    done = run_python(write_script(tmp_path, script), TRITON_INTERPRET=0)
    assert done.stdout.split() == ["190", "190", "True"], done.stderr


def test_a_thread_that_cannot_select_its_gpu_raises_in_the_loop(stand_in, monkeypatch):
    monkeypatch.setattr(cuda, "adopt", lambda device: int("no such GPU"))
    with pytest.raises(ValueError, match="no such GPU"):
        list(DataLoader(range(4), num_workers=1, device=stand_in.device))


def test_the_threads_of_a_dropped_iterator_end(gpu):
    before = set(threading.enumerate())
    next(iter(DataLoader(range(40), num_workers=1, device=gpu.device)))
    wait_until(lambda: set(threading.enumerate()) <= before)


class TestOnTheGpuOnly:
    pytestmark = needs_cuda

    @pytest.mark.parametrize("workers", [0, 2])
    @pytest.mark.parametrize("collate", [pair, moves_itself])
    def test_next_does_not_wait_for_the_training_stream(self, workers, collate):
        batches = iter(DataLoader(range(40), 2, num_workers=workers, collate_fn=collate, device="cuda"))
        for _ in range(12):  # until slots are pinned and memory is cached
            next(batches)
        torch.cuda._sleep(4_000_000_000)
        next(batches)
        assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()

    def test_a_busy_training_stream_reads_each_batch_before_its_memory_is_used_again(self):
        sums = []
        for batch in DataLoader(range(100), 2, num_workers=2, collate_fn=rows, device="cuda"):
            torch.cuda._sleep(10_000_000)
            sums.append(batch.sum(1))
        assert torch.cat(sums).tolist() == (WIDTH * np.arange(100)).tolist()

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_a_loader_for_the_second_gpu_takes_no_memory_on_the_first(self):
        script = (
            "import batchwell, torch; list(batchwell.DataLoader(range(4), device='cuda:1'));"
            "print(torch._C._cuda_hasPrimaryContext(0))"
        )
        assert run_python("-c", script).stdout.strip() == "False"

    def test_a_refused_registration_leaves_no_error_behind(self):
        assert not cuda.register(torch.device("cuda", 0), 0, 4096)
        assert torch.ones(2, device="cuda").sum() == 2
