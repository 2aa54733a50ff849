"""A stream recovers and resumes exactly, or the user is told that it does not."""

import collections
import itertools
import os
import pathlib
import signal
import warnings

import pytest
import torch
from torch.utils import data

from batchwell import BatchwellWarning, DataLoader, Mix, WorkerCrashed
from tests.resumable import (
    STREAMS,
    Buffered,
    Complete,
    CountsAtItsEnd,
    CountsPasses,
    Stateless,
    StateOnlyOnceBegun,
    ToldItsEpoch,
    endless,
    plain,
    stored,
)
from tests.support import first_time, misbehave, torchrun, write_script

pytestmark = pytest.mark.filterwarnings("error::batchwell.BatchwellWarning", "ignore:Worker . .* died")
WORKERS = {
    "none": {},
    "two": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def check_every_stop(make, stops, steps, to_lists=plain):
    with make() as loader:
        batches, expected, states = endless(loader), [], {}
        for step in range(steps):
            states[step] = stored(loader.state_dict())
            expected += to_lists([next(batches)])
    for stop in stops:
        with make() as resumed:
            resumed.load_state_dict(states[stop])
            assert to_lists(itertools.islice(endless(resumed), steps - stop)) == expected[stop:], stop
    return expected


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", STREAMS)
def test_any_repeatable_stream_resumes_exactly(kind, workers):
    stops = range(13) if workers == "none" else [1, 5, 6, 9, 12]
    check_every_stop(lambda: DataLoader(kind(), 3, seed=1, **WORKERS[workers]), stops, 16)


@pytest.mark.parametrize("every", [0, 3])
def test_rare_snapshots_change_no_batch(every):
    check_every_stop(lambda: DataLoader(Complete(30), 2, seed=1, snapshot_every_n_steps=every), range(20), 24)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("kind", STREAMS)
def test_a_killed_worker_changes_no_batch(kind, seed, tmp_path):
    def two_epochs(dataset):
        torch.manual_seed(0)
        with DataLoader(dataset, 3, num_workers=2, persistent_workers=True, seed=seed) as loader:
            return plain([*loader, *loader]), loader.stats().restarts

    calm, _ = two_epochs(kind(40))
    assert two_epochs(kind(40, die_at=calm[8][0], once=tmp_path)) == (calm, 1)


def hugging_face_stream():
    rows = pytest.importorskip("datasets").Dataset.from_dict({"n": range(60)})
    return rows.to_iterable_dataset(4).shuffle(seed=0, buffer_size=10)


def numbers(batches):
    return [batch["n"].tolist() for batch in batches]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_shuffled_hugging_face_stream_resumes_exactly_and_its_epochs_differ(workers):
    def make():
        return DataLoader(hugging_face_stream(), 10, seed=0, **WORKERS[workers])

    batches = check_every_stop(make, [3, 6, 8], 15, numbers)
    first, second = list(itertools.chain(*batches[:6])), list(itertools.chain(*batches[6:12]))
    assert sorted(first) == sorted(second) == list(range(60))
    assert first != second


def test_a_shuffled_hugging_face_stream_loses_nothing_with_its_worker():
    calm, seen = numbers(DataLoader(hugging_face_stream(), 2, num_workers=1, seed=0)), []
    loader = DataLoader(hugging_face_stream(), 2, num_workers=1, seed=0)
    for batch in loader:
        seen += numbers([batch])
        if len(seen) == 12:
            os.kill(*loader.stats().worker_memory, signal.SIGKILL)
    assert (seen, loader.stats().restarts) == (calm, 1)


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("workers", WORKERS)
def test_a_webdataset_resumes_exactly(tmp_path, workers):
    webdataset = pytest.importorskip("webdataset")
    for shard in range(4):
        with webdataset.TarWriter(str(tmp_path / f"{shard}.tar")) as writer:
            for number in range(10 * shard, 10 * shard + 10):
                writer.write({"__key__": str(number), "cls": number})

    def make():
        shards = webdataset.WebDataset(f"{tmp_path}/{{0..3}}.tar", shardshuffle=4, detshuffle=True, seed=1)
        stream = shards.compose(webdataset.detshuffle(8, 8)).decode().map(lambda sample: {"n": sample["cls"]})
        return DataLoader(
            stream,
            5,
            seed=0,
            collate_fn=lambda rows: {"n": torch.tensor([row["n"] for row in rows])},
            **WORKERS[workers],
        )

    check_every_stop(make, [3, 8, 11], 20, numbers)


class Unrepeatable(data.IterableDataset):
    def __init__(self, once=None):
        self.once = once

    def __iter__(self):
        for number in range(12):
            if number == 6 and self.once and first_time(self.once):
                misbehave("kill")
            yield int.from_bytes(os.urandom(6), "big")


class Queue(Unrepeatable):
    taken = 0

    def __iter__(self):
        while self.taken < 12:
            self.taken += 1
            yield self.taken, int.from_bytes(os.urandom(6), "big")

    def state_dict(self):
        return {"taken": self.taken}

    def load_state_dict(self, state):
        self.taken = state["taken"]


def resumed_after(steps, make, **options):
    loader, resumed = DataLoader(make(), 2, seed=0), DataLoader(make(), 2, seed=0, **options)
    list(itertools.islice(loader, steps))
    resumed.load_state_dict(loader.state_dict())
    return resumed


def test_a_stream_that_cannot_repeat_says_so_and_starts_again():
    with pytest.warns(BatchwellWarning, match="gave other batches.*starts its epoch again"):
        assert len(list(resumed_after(3, Unrepeatable))) == 6


def test_the_death_of_its_worker_is_an_error(tmp_path):
    with pytest.raises(WorkerCrashed, match="gave other batches"):
        list(DataLoader(Unrepeatable(tmp_path), 2, num_workers=1))


def test_a_queue_goes_on_from_its_own_state_with_a_warning_unless_that_is_trusted():
    with pytest.warns(BatchwellWarning, match="goes on from its own state_dict"):
        warned = [batch[0].tolist() for batch in resumed_after(4, Queue)]
    trusted = [batch[0].tolist() for batch in resumed_after(4, Queue, trust_stream_state=True)]
    assert warned == trusted == [[9, 10], [11, 12]]


def test_a_trusted_stream_without_state_loses_nothing_to_a_check_between_epochs():
    class TakesFour(data.IterableDataset):
        def __iter__(self):
            return itertools.islice(source, 4)

    source = itertools.count()
    resumed = resumed_after(9, TakesFour, trust_stream_state=True)
    assert plain(resumed) == [[4, 5], [6, 7]]


def test_a_long_replay_can_be_declined():
    with pytest.warns(BatchwellWarning, match="read 20 samples again, and max_replay is 10"):
        assert len(list(resumed_after(10, lambda: Stateless(40), max_replay=10))) == 20
    with pytest.warns(BatchwellWarning, match="max_replay.*shuffle buffer"):
        assert len(list(resumed_after(10, lambda: Buffered(40), max_replay=10))) < 10


def test_complete_state_spares_the_replay():
    class Watched(Complete):
        def values(self):
            for value in super().values():
                read.append(value)
                yield value

    read = []
    resumed = resumed_after(400, lambda: Watched(1000))
    read.clear()
    next(iter(resumed))
    assert len(read) == 6  # two batches to check the state, and the new one


def test_a_long_replay_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("batchwell.workers.streams.rewinding._SECONDS_BEFORE_BAR", 0)
    list(resumed_after(3, Stateless))
    assert "replaying a stream" in capsys.readouterr().err


class GoesOnAfterErrors(data.IterableDataset):
    def __iter__(self):
        return map(int, ["1", "2", "3", "bad", "5", "6", "7", "bad", "9", "10", "11"])


@pytest.mark.parametrize("workers", [0, 1])
def test_on_error_passes_over_bad_samples_and_their_count_is_state(workers):
    def make(**options):
        return DataLoader(GoesOnAfterErrors(), 3, num_workers=workers, on_error="skip", seed=0, **options)

    with pytest.warns(BatchwellWarning, match="Skipped sample"):
        batches = check_every_stop(make, [1, 2], 3)
        loader, resumed = make(max_errors=1), make(max_errors=1)
        list(itertools.islice(loader, 2))
    assert batches == [[1, 2, 3], [5, 6, 7], [9, 10, 11]]
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="bad sample number 2"):
        list(resumed)


def test_an_error_that_ends_a_generator_is_not_passed_over():
    class Ended(data.IterableDataset):
        def __iter__(self):
            yield from GoesOnAfterErrors()

    with pytest.raises(ValueError, match="ends a generator for good"):
        list(DataLoader(Ended(), 3, on_error="skip"))


@pytest.mark.parametrize("workers", ["none", "two"])
def test_the_users_own_set_epoch_is_left_alone(workers):
    def epochs(loader_class, **options):
        stream, seen = ToldItsEpoch(), []
        loader = loader_class(stream, 3, **WORKERS[workers], **options)
        for epoch in (5, 5, 9):
            stream.set_epoch(epoch)
            seen.append(plain(loader))
        return seen

    assert epochs(DataLoader, seed=0) == epochs(data.DataLoader)


def test_epochs_reach_a_stream_only_under_a_seed():
    for seed, last_epoch in ((0, 2), (None, 0)):
        loader = DataLoader(ToldItsEpoch(), 3, seed=seed)
        list(itertools.islice(endless(loader), 11))
        assert loader.dataset.epoch == last_epoch


def test_a_stream_that_outruns_its_length_gives_torchs_warning():
    class Unsharded(data.IterableDataset):
        def __len__(self):
            return 4

        def __iter__(self):
            return iter(range(4))

    def read(kind, workers):
        loader = kind(Unsharded(), None, num_workers=workers)
        return len(loader), list(loader)

    for kind in (data.DataLoader, DataLoader):
        with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 4"):
            read(kind, 2)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            read(kind, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_mix_keeps_the_place_of_its_streams_when_it_is_closed(workers):
    def make(steps):
        loaders = {
            kind.__name__: DataLoader(kind(), 3, num_workers=workers, seed=0)
            for kind in (Stateless, Buffered)
        }
        return Mix(loaders, steps=steps)

    mix, seen = make(4), []
    for _ in range(4):
        seen += [batch.tolist() for _, batch in mix]
        mix.close()
    assert seen == [batch.tolist() for _, batch in make(16)]


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def frame(samples):
    return pytest.importorskip("pandas").DataFrame({"n": samples})


def table(samples):
    return pytest.importorskip("pyarrow").table({"n": samples})


@pytest.mark.parametrize(
    "collate",
    [
        frame,
        table,
        Slotted,
        set,
        lambda samples: [pathlib.PurePath(str(each)) for each in samples],
        lambda samples: [{"n": each} for each in samples] * 1365,
        lambda samples: torch.tensor(samples).to_sparse(),
    ],
    ids=["frame", "table", "slots", "set", "paths", "many dicts", "sparse"],
)
def test_a_state_that_leaves_out_a_buffer_is_noticed_in_any_kind_of_batch(collate):
    def shown(batches):
        return [repr(getattr(batch, "value", batch)) for batch in batches]

    check_every_stop(lambda: DataLoader(Buffered(40), 3, collate_fn=collate, seed=0), [6], 12, shown)


def test_a_batch_may_be_a_mapping_that_iterates_over_its_rows():
    class LikeATensorDict(collections.UserDict):
        def __iter__(self):
            raise TypeError("iteration over a 0-d batch")

        def keys(self):
            return self.data.keys()

        def values(self):
            return self.data.values()

    loader = DataLoader(Complete(4), 4, collate_fn=lambda samples: LikeATensorDict(n=samples))
    assert [sorted(batch["n"]) for batch in loader] == [[0, 1, 2, 3]]


class Flaky(Stateless):
    fails_at = None

    def values(self):
        for number, value in enumerate(super().values()):
            if number == self.fails_at:
                self.fails_at = None
                raise ConnectionError("the server is away")
            yield value


@pytest.mark.parametrize("fails_at", [3, 4])
def test_an_error_in_a_replay_is_raised_and_the_next_call_replays_anew(fails_at):
    loader, resumed = DataLoader(Flaky(), 3, seed=0), DataLoader(Flaky(), 3, seed=0)
    batches = iter(loader)
    list(itertools.islice(batches, 3))
    resumed.load_state_dict(loader.state_dict())
    resumed.dataset.fails_at, resumed_batches = fails_at, iter(resumed)
    with pytest.raises(ConnectionError):
        next(resumed_batches)
    assert plain(resumed_batches) == plain(batches)


def test_errors_that_the_loop_caught_do_not_stand_in_the_way_of_a_resume():
    loader, resumed = DataLoader(GoesOnAfterErrors(), 3, seed=0), DataLoader(GoesOnAfterErrors(), 3, seed=0)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="bad"):
        next(batches)
    assert next(batches).tolist() == [5, 6, 7]
    resumed.load_state_dict(loader.state_dict())
    batches = iter(resumed)
    with pytest.raises(ValueError, match="bad") as caught:
        next(batches)
    assert "sample 6" in str(caught.value).lower()
    assert plain(batches) == [[9, 10, 11]]


@pytest.mark.parametrize("workers", WORKERS)
def test_a_seeded_epoch_that_is_chosen_again_has_the_same_draws(workers):
    with DataLoader(Stateless(), 3, seed=0, **WORKERS[workers]) as loader:
        first = plain(loader)
        loader.set_epoch(0)
        assert plain(loader) == first


@pytest.mark.parametrize("kind", [Complete, Unrepeatable])
def test_workers_that_follow_a_close_begin_from_the_trainers_copy(kind):
    with DataLoader(kind(), 3, seed=0, **WORKERS["persistent"]) as loader:
        list(loader)
        loader.close()
        loader.dataset.epoch = 7
        batches = plain(loader)
    if kind is Complete:
        assert batches == plain(data.DataLoader(loader.dataset, 3, num_workers=2))


def test_a_copy_with_other_options_goes_on_with_the_same_stream():
    loader, calm = DataLoader(CountsPasses(), 3, seed=0), DataLoader(CountsPasses(), 3, seed=0)
    assert [plain(loader), plain(loader.with_options(retries=0))] == [plain(calm), plain(calm)]


def test_a_stream_that_was_swapped_behind_torchs_guard_is_the_one_that_is_read():
    loader = DataLoader(Complete(4), 4)
    vars(loader)["dataset"] = Complete(2)
    assert plain(loader) == plain(data.DataLoader(Complete(2), 4))


def test_workers_that_do_not_persist_may_change_in_number_between_epochs():
    loader, resumed = (DataLoader(Complete(), 3, seed=0, num_workers=count) for count in (1, 2))
    list(loader)
    resumed.load_state_dict(loader.state_dict())
    assert plain(resumed) == plain(data.DataLoader(Complete(), 3, num_workers=2))


def test_ranks_neither_hang_nor_drift_apart_in_silence(tmp_path):
    code = """
        import datetime, warnings, torch, torch.distributed as dist, batchwell
        from torch.utils.data.datapipes.iter import IterableWrapper
        from tests.resumable import Complete, ToldItsEpoch, plain

        def make():
            return batchwell.DataLoader(IterableWrapper(range(24)).shuffle().sharding_filter(), 2)

        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
        loader, resumed = make(), make()
        batches = iter(loader)
        next(batches)
        states = [loader.state_dict()]
        dist.broadcast_object_list(states, src=0)
        resumed.load_state_dict(states[0])
        assert plain(resumed) == plain(batches)
        dist.barrier()

        loader = batchwell.DataLoader(ToldItsEpoch(), 2, seed=0)
        if dist.get_rank() == 0:
            next(iter(loader))
        with warnings.catch_warnings(record=True) as caught:
            list(loader)
        assert ["looked at a batch" in str(each.message) for each in caught] == [True] * (1 - dist.get_rank())
        dist.barrier()

        # As version 1 comes out of torch.distributed.checkpoint: one rank's, without the key that says whose.
        loader = batchwell.DataLoader(Complete(), 2, seed=0)
        stream = {"samples": 2, "ended": False, "dataset": {"epoch": 9, "position": 2}}
        with warnings.catch_warnings(record=True) as caught:
            loader.load_state_dict({**loader.state_dict(), "version": 1, "step": 1, "streams": [stream]})
        assert "does not tell whose" in str(caught[0].message)
        assert plain(loader) == plain(torch.utils.data.DataLoader(Complete(), 2))[1:]
    """
    torchrun(write_script(tmp_path, code))


@pytest.mark.parametrize(("steps", "every"), [(1, 1), (2, 1), (2, 2), (3, 0)])
@pytest.mark.parametrize("kind", [Complete, StateOnlyOnceBegun])
def test_the_epoch_after_one_that_was_left_early_resumes_exactly(kind, steps, every):
    loader, resumed = (DataLoader(kind(), 3, seed=0, snapshot_every_n_steps=every) for _ in range(2))
    list(itertools.islice(loader, steps))
    loader.set_epoch(1)
    resumed.load_state_dict(stored(loader.state_dict()))
    assert plain(resumed) == plain(loader)


def joined_hugging_face_stream(how):
    datasets = pytest.importorskip("datasets")
    first, second = (
        datasets.Dataset.from_dict({"n": numbers}).to_iterable_dataset(4)
        for numbers in (range(80), range(80, 100))
    )
    if "shuffled" in how:
        second = second.shuffle(seed=0, buffer_size=8)
    if "concatenated" in how:
        return datasets.concatenate_datasets([first, second])
    return datasets.interleave_datasets([first, second], [0.9, 0.1], seed=0)


@pytest.mark.parametrize(("workers", "seed"), [("none", 0), ("two", 0), ("persistent", None)])
@pytest.mark.parametrize(
    "how", ["concatenated", "interleaved", "concatenated, shuffled", "interleaved, shuffled"]
)
def test_joined_hugging_face_streams_resume_exactly(how, workers, seed):
    def make():
        return DataLoader(joined_hugging_face_stream(how), 2, seed=seed, **WORKERS[workers])

    check_every_stop(make, range(1, 52, 4) if workers == "none" else [1, 30, 51], 56, numbers)


def test_without_a_seed_or_workers_a_stream_that_counts_its_passes_repeats_no_epoch():
    check_every_stop(lambda: DataLoader(CountsPasses(), 3), [5, 7, 10], 15)


@pytest.mark.parametrize("workers", ["none", "persistent"])
def test_a_count_that_a_stream_raises_at_its_end_is_kept_between_epochs(workers):
    loader, resumed = (DataLoader(CountsAtItsEnd(), 3, seed=0, **WORKERS[workers]) for _ in range(2))
    with loader, resumed:
        list(loader)
        resumed.load_state_dict(stored(loader.state_dict()))
        assert plain(resumed) == plain(loader)


def test_a_damaged_count_of_passes_is_refused_and_not_replayed_for_ever():
    class Numbers(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(12))

    stopped, resumed = (DataLoader(Numbers(), 4, seed=0) for _ in range(2))
    next(iter(stopped))
    state = stopped.state_dict()
    start = state["streams"][0]["bookmarks"][0]["start"]
    start.update(earlier_passes=1 << 40)
    with pytest.raises(ValueError, match="the state is damaged"):
        resumed.load_state_dict(state)
    start.update(earlier_passes=0, shared_seed=7)  # which only a DataPipe has a use for
    resumed.load_state_dict(state)
    assert [batch.tolist() for batch in resumed] == [[4, 5, 6, 7], [8, 9, 10, 11]]
