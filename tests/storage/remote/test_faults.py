import itertools
import os
import pickle
import re
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import psutil
import pytest
import torch

import batchwell
from batchwell import DataError, DataLoader, StorageUnavailable, storage
from batchwell.storage import meter
from batchwell.storage.url import as_url, options_text
from batchwell.workers.failures.small_pickles import small_pickle
from testdata.servers import Redirect
from tests.storage.remote.test_read_ahead import await_all_fetches
from tests.support import (
    ORDINARY_PATH,
    assert_same,
    first_time,
    is_running,
    run_python,
    wait_until,
    write_script,
)

CONTENT = np.random.default_rng(0).bytes(300_000)
ROWS = np.arange(40 * 20_000, dtype=np.int32).reshape(40, -1)


@pytest.fixture
def url(server, tmp_path):
    (tmp_path / "a.bin").write_bytes(CONTENT)
    return f"{server.url}/a.bin"


def write_rows(path, values=ROWS):
    with h5py.File(path, "w") as file:
        file["x"] = values


def couriers(pid=None):
    children = psutil.Process(pid).children(recursive=True)
    return [child for child in children if any("courier" in word for word in child.cmdline()[:3])]


def default_collate_wrapped(samples):
    return torch.utils.data.default_collate(samples)


def in_turn(*tricks):
    turns = itertools.cycle(tricks)
    return lambda request: next(turns)


def test_a_range_of_a_file_or_url_is_a_slice_of_its_bytes(url, tmp_path):
    (tmp_path / "empty").touch()
    for place in (tmp_path / "a.bin", url):
        assert storage.read(place) == CONTENT
        for start, length in [
            (0, 1),
            (7, 0),
            (7, 100),
            (299_990, 100),
            (300_000, 5),
            (10**7, None),
            (5, None),
        ]:
            assert storage.read(place, start, length) == CONTENT[start:][:length]
        assert storage.read(str(place).replace("a.bin", "empty")) == b""
        with pytest.raises(FileNotFoundError, match=r"a\.binx: no such"):
            storage.read(f"{place}x")
        with pytest.raises(ValueError, match="negative"):
            storage.read(place, -1)


def test_a_url_survives_pathlib_and_a_malformed_one_is_named(server, url, tmp_path, monkeypatch):
    assert storage.read(Path(url)) == CONTENT
    for text, cause in [
        ("s3a://data/a.h5", "must start with s3://"),
        ("file:///a.h5", "plain path"),
        ("s3://", "'' is not the name of a bucket"),
        ("s3://key:sec/ret@data/a.h5", "^the URL of a bucket cannot hold credentials"),
        ("http:///a.h5", "names no server"),
        (f"{server.url}/*.h5", "HTTP cannot list"),
    ]:
        with pytest.raises(DataError, match=cause):
            batchwell.hdf5.Rows(text, "x")
    monkeypatch.chdir(tmp_path)
    Path("s3:").mkdir()
    Path("s3:/a").write_bytes(b"local")
    assert storage.read(Path("s3:/a")) == b"local"


def test_bad_settings_are_refused_and_change_nothing():
    before = dict(os.environ)
    for settings in [{"cache_size": "lots"}, {"connections": 0}, {"connections": 1.5}, {"patience": -1}]:
        with pytest.raises(ValueError, match=r"cache size|connections|patience"):
            storage.configure(cache_folder="/somewhere", **settings)
    assert dict(os.environ) == before


def test_passing_faults_are_retried_and_counted(server, url):
    server.mischief = in_turn(503, "reset", "cut short", "stall", 429, None)
    assert storage.read(url, 5, 200_000, storage_options={"read_timeout": "1s"}) == CONTENT[5:200_005]
    counts = meter.take()
    assert counts.bytes == 200_000 and counts.retries == counts.requests - 1 >= 5 and counts.wait_seconds > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_passing_faults_change_no_batch(server, pictures, workers):
    options = {"batch_size": 4, "shuffle": True, "seed": 1}
    remote = batchwell.images.List(pictures, root=server.url)
    server.forget()
    server.mischief = in_turn(None, 503, None, "reset", None, "cut short", None)
    local = list(DataLoader(batchwell.images.List(pictures), **options))
    loader = DataLoader(remote, num_workers=workers, **options)
    assert_same(list(loader), local)
    assert loader.stats().storage.retries == len(server.requests) - 24 > 0


def test_a_missing_object_is_a_bad_sample(server, pictures, tmp_path):
    (tmp_path / "5.jpg").unlink()
    loader = DataLoader(batchwell.images.List(pictures, root=server.url), 4, on_error="skip")
    with pytest.warns(batchwell.BatchwellWarning, match=f"{server.url}/5.jpg: no such object"):
        assert [label for _, labels in loader for label in labels] == [*range(5), *range(6, 24)]


@pytest.mark.parametrize(
    ("trick", "cause", "options"),
    [
        (503, "503 .* gave up", {"num_workers": 1, "sample_timeout": 1}),  # which the wait outlasts
        (503, "503 .* gave up", {"num_workers": 1, "sample_timeout": 1, "threads": 2}),
        (403, "access was refused", {"on_error": "replace"}),
        (403, "access was refused", {"threads": 3, "retry_on": OSError, "retries": 1}),
        (400, "400", {"retry_on": OSError, "retries": 1, "collate_fn": default_collate_wrapped}),
    ],
)
def test_an_outage_is_not_a_run_of_bad_samples(server, pictures, trick, cause, options):
    storage.configure(patience=1.3)
    dataset = batchwell.images.List(pictures, root=server.url)
    server.mischief = lambda request: trick if request.path == "/9.jpg" else None
    loader = DataLoader(dataset, 4, **{"on_error": "skip", **options})
    labels = []
    with pytest.raises(StorageUnavailable, match=f"9.jpg: .*{cause}") as caught:
        for _, more in loader:
            labels += more.tolist()
    assert "No sample is at fault" in str(caught.value) and "replay" not in str(caught.value)
    assert "on_error" not in str(caught.value) and not loader.stats().errors
    server.mischief = lambda request: None
    resumed = DataLoader(dataset, 4)
    resumed.load_state_dict(loader.state_dict())
    assert labels + [label for _, more in resumed for label in more] == list(range(24))


def test_an_outage_that_is_over_when_a_batch_is_due_does_no_harm(server, pictures):
    dataset = batchwell.images.List(pictures, root=server.url)
    server.forget()
    server.mischief = lambda request: 403 if request.path == "/9.jpg" else None
    batches = iter(DataLoader(dataset, 4))
    next(batches)
    await_all_fetches()
    server.mischief = lambda request: None
    assert [label for _, labels in batches for label in labels] == list(range(4, 24))


def test_threads_do_not_wait_out_an_outage_once_for_each_sample(server, url):
    server.mischief = lambda request: 403
    with pytest.raises(StorageUnavailable):
        next(iter(DataLoader(Pieces(url, None, None), 8, threads=2, on_error="skip", sampler=range(8))))
    assert len(server.requests) <= 2


class Wrapping(torch.utils.data.IterableDataset):
    def __init__(self, url):
        self.url = url

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return storage.read(self.url)
        except OSError:
            raise ValueError("no sample") from None


def test_a_stream_does_not_pass_over_an_outage_even_if_it_wraps_the_error(server, url):
    server.mischief = lambda request: 401
    with pytest.raises(ValueError, match="no sample"):
        next(iter(DataLoader(Wrapping(url), 2, on_error="skip")))
    assert len(server.requests) == 1


def test_an_address_where_nothing_listens_is_given_up_quickly(dead_end):
    with pytest.raises(
        StorageUnavailable, match=r"cannot be reached: Connection refused; gave up after \d s"
    ):
        storage.read(f"{dead_end}/a.bin")


def test_a_reply_that_cannot_be_used_is_not_retried_and_says_why(server, url):
    for headers, cause in [
        ({"Content-Length": None}, "no Content-Length"),
        ({"Content-Range": "bytes 0-4/300000"}, "another range"),
        ({"Last-Modified": "Tuesday, 29-Dec-26 05:00:00 GMT"}, "Invalid last modified"),
        ({"Content-Encoding": "gzip"}, "Content-Encoding: gzip"),
    ]:
        server.mischief = lambda request, headers=headers: headers
        with pytest.raises(StorageUnavailable, match=cause):
            storage.read(url, 5, 5)
    assert len(server.requests) == 4


def test_a_list_whose_images_are_all_refused_says_so_at_once(server, pictures, tmp_path):
    (tmp_path / "signed.txt").write_text(f"{server.url}/0.jpg?sig=old 1\n")
    server.mischief = lambda request: 403
    for arguments in [(pictures, server.url), (tmp_path / "signed.txt",)]:
        with pytest.raises(StorageUnavailable, match=r"/0\.jpg\S*: access was refused"):
            batchwell.images.List(*arguments)
    assert len(server.requests) < 30


def test_a_server_that_ignores_ranges_serves_only_whole_objects(server, url, pictures):
    server.mischief = lambda request: "ignore range"
    assert_same(batchwell.images.List(pictures, server.url)[3], batchwell.images.List(pictures)[3])
    for read in (lambda: storage.read(url, 5, 5), lambda: batchwell.hdf5.Rows(url, "x")):
        with pytest.raises(StorageUnavailable, match=f"{url}: the server ignores ranges"):
            read()


def test_an_empty_file_is_not_blamed_on_a_server_that_ignores_its_range_as_nginx_does(server, url, tmp_path):
    write_rows(tmp_path / "rows.h5")
    rows = batchwell.hdf5.Rows(f"{server.url}/rows.h5", "x")
    for name in ("a.bin", "rows.h5"):
        (tmp_path / name).write_bytes(b"")
    server.mischief = lambda request: "ignore range"
    server.etags = None
    assert storage.read(url, 0, 5) == b""
    with pytest.raises(DataError, match=r"a\.bin") as caught:
        batchwell.hdf5.Rows(url, "x")
    assert not isinstance(caught.value, StorageUnavailable)
    with pytest.raises(DataError, match=r"rows\.h5: the object has changed"):
        rows[39]


def test_a_redirect_is_followed_but_not_for_ever(server, url):
    server.mischief = lambda request: Redirect(url) if request.path == "/moved" else None
    assert storage.read(f"{server.url}/moved", 5, 9) == CONTENT[5:14]
    server.mischief = lambda request: Redirect(url)
    with pytest.raises(StorageUnavailable, match=f"{url}: the server redirects again and again$"):
        storage.read(url)


@pytest.mark.parametrize(
    ("etags", "trick"), [("strong", None), ("strong", "ignore if-match"), ("weak", None), (None, None)]
)
def test_a_changed_object_is_an_error_and_a_new_dataset_reads_it(server, tmp_path, etags, trick):
    server.etags, server.mischief = etags, lambda request: trick
    write_rows(tmp_path / "a.h5")
    os.utime(tmp_path / "a.h5", (1e9, 1e9))
    url = f"{server.url}/a.h5"
    rows, file = batchwell.hdf5.Rows(url, "x"), batchwell.hdf5.File(url)
    assert_same([rows[3], file["x"][3]], [ROWS[3]] * 2)
    write_rows(tmp_path / "b.h5", -ROWS)
    os.replace(tmp_path / "b.h5", tmp_path / "a.h5")
    for read in (lambda: rows[30], lambda: file["x"][30]):
        with pytest.raises(DataError, match=f"{url}: the object has changed"):
            read()
    assert_same([batchwell.hdf5.Rows(url, "x")[3], batchwell.hdf5.File(url)["x"][3]], [-ROWS[3]] * 2)


def test_an_outage_while_indexing_is_not_taken_for_damage(server, tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number, row in enumerate(ROWS):
            file[f"{number:02}"] = row
    for good_requests in (1, 2, 4, 7):
        server.forget()
        server.mischief = lambda request, good=good_requests: 403 if len(server.requests) > good else None
        with pytest.raises(StorageUnavailable, match="refused"):
            batchwell.hdf5.Keyed(f"{server.url}/a.h5")
    server.mischief = lambda request: None
    assert_same(batchwell.hdf5.Keyed(f"{server.url}/a.h5")[39], ROWS[39])


def test_an_outage_in_a_walk_through_a_file_is_raised_once(server, tmp_path):
    uses = [
        list,
        lambda group: "x" in group,
        lambda group: group.attrs.get("a"),
        lambda group: group.visit(str),
    ]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(len(uses)):
            group = file.create_group(str(number))
            file[f"gap {number}"] = ROWS[:2]
            for member in range(20):
                group[f"{member}"] = ROWS[0, :5000]
            group["x"], group.attrs["a"] = 1, "v" * 5000
            file[f"another gap {number}"] = ROWS[:2]
    for number, use in enumerate(uses):
        with batchwell.hdf5.File(f"{server.url}/a.h5") as file, h5py.File(tmp_path / "a.h5") as local:
            group = file[str(number)]
            file.release_handles()
            len(file)  # which opens it anew, with little of it read
            server.mischief = lambda request: 403
            with pytest.raises(StorageUnavailable):
                use(group)
            server.mischief = lambda request: None
            assert use(group) == use(local[str(number)])


def test_no_form_of_secret_gets_into_a_report_or_a_message(pictures):
    mixed = batchwell.images.List(pictures)
    mixed._url_options = options_text({"some_new_key": "SESAME"})
    holders = [as_url("http://SESAME@h/a"), as_url("az://c/a", {"master_key": "SESAME"}), mixed]
    for holder in [*holders, ["https://SESAME@h/a"]]:
        with pytest.raises(ValueError, match="credentials"):
            small_pickle(holder)
    assert small_pickle(as_url("s3://b/a@2x.png", {"region": "here", "anon": True}))
    for start, sign in itertools.product(["https", "s3", "s3a"], "/?#"):
        with pytest.raises(DataError) as caught:
            as_url(f"{start}://me:SES{sign}AME@host/a.h5")
        quoted = DataError(f"line 1: '{start}://me:SES{sign}AME@host/a.h5' is odd")
        assert not re.search("SES|AME", f"{caught.value} {quoted}")


def test_secrets_reach_the_server_and_nothing_else(server, pictures, tmp_path, monkeypatch):
    monkeypatch.setenv("BATCHWELL_CACHE", str(tmp_path / "ours"))
    storage.configure(cache_size="1M")
    write_rows(tmp_path / "a.h5")
    base = server.url.replace("//", "//me:SESAME@")
    options = {"headers": {"X-Key": "SESAME"}}
    (tmp_path / "signed.txt").write_text(
        "".join(f"{server.url}/{n}.jpg?X-Amz-Signature=SESAME {n}\n" for n in (0, 1))
    )
    datasets = [
        batchwell.hdf5.Rows(f"{base}/a.h5?id=7&token=SESAME", "x"),
        batchwell.hdf5.Rows(f"{server.url}/a.h5", "x", storage_options=options),
        batchwell.images.List(tmp_path / "signed.txt"),
    ]
    shown = []
    for dataset in datasets:
        server.mischief = lambda request: None if "SESAME" in str(request) else 401
        pickle.loads(pickle.dumps(dataset))[1]
        server.mischief = lambda request: 403
        loader = DataLoader(dataset, shuffle=True, seed=0)
        with pytest.raises(StorageUnavailable) as caught:
            next(iter(loader))
        shown += [caught.value, dataset, dataset.sample_name(0), loader.state_dict(), loader.stats()]
    (tmp_path / "bad.txt").write_text(f"{base}/0.jpg?sig=SESAME 1\n{base}/1.jpg?sig=SESAME 1 x y\n")
    server.mischief = lambda request: None
    with pytest.raises(DataError, match=r"line 2: .*1\.jpg") as caught:
        batchwell.images.List(tmp_path / "bad.txt")
    assert "SESAME" not in repr([*map(str, shown), caught.value])
    assert any(request.headers.get("authorization") == "Basic bWU6U0VTQU1F" for request in server.requests)
    kept = [path for path in (tmp_path / "ours").rglob("*") if path.is_file()]
    reports = [path.read_text() for path in kept if path.suffix == ".json"]
    assert len(reports) == 3 and all('"dataset": null' in report for report in reports)
    assert not any(b"SESAME" in path.read_bytes() for path in kept)


class Pieces(torch.utils.data.Dataset):
    """At index 9 it once kills its own process, or that process's courier."""

    def __init__(self, url, victim, folder):
        self.url, self.victim, self.folder = url, victim, folder

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if index == 9 and first_time(self.folder):
            (courier,) = couriers()
            Path(self.folder, "courier").write_text(str(courier.pid))
            os.kill({"worker": os.getpid(), "courier": courier.pid}[self.victim], signal.SIGKILL)
        return storage.read(self.url, 1000 * index, 10)


@pytest.mark.filterwarnings("ignore:Worker . .* died")
@pytest.mark.parametrize("victim", ["worker", "courier"])
def test_a_killed_worker_or_courier_changes_nothing_and_leaves_nothing(url, tmp_path, victim):
    storage.read(url)  # so that workers inherit this process's way to its courier
    loader = DataLoader(Pieces(url, victim, tmp_path), 4, num_workers=2)
    assert [piece for batch in loader for piece in batch] == [
        CONTENT[at : at + 10] for at in range(0, 20_000, 1000)
    ]
    wait_until(lambda: not is_running(int((tmp_path / "courier").read_text())))
    assert storage.read(url) == CONTENT


def test_workers_read_although_the_script_has_used_the_client_and_exit_is_clean(server, tmp_path):
    write_rows(tmp_path / "a.h5")
    script = f"""
        import obstore.store, torch, batchwell

        if __name__ == "__main__":
            obstore.store.HTTPStore("{server.url}", client_options={{"allow_http": True}}).get("a.h5")
            file = batchwell.hdf5.File("{server.url}/a.h5")
            kept = file["x"].id
            for make in (torch.utils.data.DataLoader, batchwell.DataLoader):
                loader = make(file["x"], 40, num_workers=1, multiprocessing_context="fork")
                print(int(next(iter(loader)).sum()))
    """
    done = run_python(write_script(tmp_path, script), PYTHONPATH=ORDINARY_PATH)
    assert done.stdout.split() == [str(ROWS.sum(dtype=np.int64))] * 2 and not done.stderr


def test_many_threads_read_at_once_and_each_gets_its_own_bytes(server, url):
    together = threading.Barrier(16, timeout=15)

    def wait_for_the_others(request):
        together.wait()

    server.mischief = wait_for_the_others
    with ThreadPoolExecutor(16) as pool:
        pieces = list(pool.map(lambda start: storage.read(url, start, 100_000), range(320)))
    assert pieces == [CONTENT[start : start + 100_000] for start in range(320)]


def test_ctrl_c_ends_a_wait_and_reading_goes_on(server, url):
    def interrupt(request):
        server.mischief = lambda request: None
        os.kill(os.getpid(), signal.SIGINT)
        return "stall"

    server.mischief = interrupt
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            storage.read(url)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert storage.read(url, 3, 3) == CONTENT[3:6]


def test_workers_forked_while_another_thread_opens_its_first_url_do_not_hold_it_up(url, monkeypatch):
    has_pipe, pipe = threading.Event(), os.pipe

    def slow_pipe():
        """The one through which `subprocess` learns that its child has started."""
        ends = pipe()
        if threading.current_thread() is not threading.main_thread():
            has_pipe.set()
            time.sleep(0.5)
        return ends

    monkeypatch.setattr(os, "pipe", slow_pipe)
    with ThreadPoolExecutor() as threads, DataLoader(range(4), num_workers=1) as loader:
        opening = threads.submit(batchwell.arrays.Tokens, url, 1000, "uint8")
        assert has_pipe.wait(60)
        batches = iter(loader)
        assert len(opening.result(timeout=30)) == 300
        assert len(list(batches)) == 4
