"""Each target writes its files, and gives a function that tries one case.

Where another reader takes the damaged input too, or the damage leaves the data as it was, data is compared.
"""

import contextlib
import io
import itertools
import json
import os
import struct
import tarfile
import zlib

import numpy as np
import torch
from PIL import Image

import batchwell
from batchwell import DataError, DataLoader, augment
from batchwell.cli.main import main as command
from batchwell.storage.courier.disk_cache import DiskCache, Entry
from benchmarks.fuzz.damage import changed, damaged, png_of, with_an_odd_value, with_tar_checksums
from benchmarks.fuzz.runner import Refused
from testdata.hdf5 import write as write_hdf5
from testdata.lmdb import FORMATS, write_lmdb
from testdata.shards import write_parquet, write_tar

_MOST_SAMPLES = 500


def samples_of(dataset):
    """Each index with its sample. The first refusal comes after all samples that can be read."""
    refusals = []
    for index in range(min(len(dataset), _MOST_SAMPLES)):
        try:
            yield index, dataset[index]
        except DataError as error:
            refusals.append(error)
    if refusals:
        raise refusals[0]


def read_all(dataset):
    return [sample for _, sample in samples_of(dataset)]


def replace(path, data):
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    os.utime(path, (0, 0))  # or a file this new is waited for
    return path


@contextlib.contextmanager
def new_file(folder, draws, data):
    """Under a name that no cache knows."""
    path = replace(folder / f"case-{draws.getrandbits(64)}", data)
    try:
        yield path
    finally:
        path.unlink()


def jpeg(mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (40, 56, 3), np.uint8)
    exif, stream = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(pixels).convert(mode).save(stream, "JPEG", exif=exif, **options)
    return stream.getvalue()


def npy(array, version=None):
    stream = io.BytesIO()
    np.lib.format.write_array(stream, array, version)
    return stream.getvalue()


def npy_files():
    numbers = np.arange(15).reshape(5, 3)
    records = np.ones(3, [("ü", "<i2", (2,)), ("b", "S3")])
    return [npy(numbers.astype(">f4")), npy(np.asfortranarray(numbers), (2, 0)), npy(records, (3, 0))]


def damaged_npy(whole, draws):
    """Changed bytes seldom leave a header that parses, so half of the cases change one word of it."""
    header = range(5, whole.index(b"}"))
    if draws.random() < 0.5:
        return changed(whole, draws, header)
    old = draws.choice(
        [b"(5, 3)", b"(3,)", b"(2,)", b"5", b"3", b"'>f4'", b"'<i8'", b"'S3'", b"False", b"True"]
    )
    numbers = [b"0", b"-1", b"True", b"2.0", b"%d" % 2**40, b"%d" % 2**70]
    shapes = [b"()", *(b"(%s, %s)" % pair for pair in itertools.product(numbers, repeat=2))]
    types = [
        b"'O'",
        b"'S0'",
        b"'V0'",
        b"'<U1'",
        b"'<M8[s]'",
        b"'(2,)i2'",
        b"'T'",
        b"[]",
        b"('<i2', 2)",
        b"'?'",
    ]
    new = draws.choice(draws.choice([numbers, shapes, types]))
    end = whole.index(b"\n", header.stop)
    return whole[:end].replace(old, new, 1).ljust(end)[:end] + whole[end:]


def shard_at(path, format=tarfile.PAX_FORMAT):
    names = ["a", "folder/b", "long" * 20 + "/" + "name" * 10, "ü"]
    members = {f"{name}.{ending}": f"{name}{ending}".encode() for name in names for ending in ("x", "y")}
    for name, kind in [("soft.x", tarfile.SYMTYPE), ("hard.x", tarfile.LNKTYPE)]:
        members[name] = link = tarfile.TarInfo()
        link.type, link.linkname = kind, "a.x"
    return replace(path, write_tar(path, members, format).read_bytes())


def files_by_tarfile(path):
    """The content of each regular file whose name is its own alone."""
    try:
        with tarfile.open(path, "r:") as archive:
            names = archive.getnames()
            files = [each for each in archive if each.isreg() and names.count(each.name) == 1]
            return {each.name: archive.extractfile(each).read() for each in files}
    except Exception:
        return {}


def tar_shards(folder):
    formats = [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT]
    wholes = [shard_at(folder / "a.tar", format).read_bytes() for format in formats]
    # The start of a name or an extension, and a header's size, kind, link and prefix.
    fields = [0, 1, 3, 8, 124, 130, 132, 156, 156, 157, 345]

    def case(draws):
        whole = draws.choice(wholes)
        places = [block + field for block in range(0, len(whole.rstrip(b"\0")), 512) for field in fields]
        data = draws.choice([damaged(whole, draws), changed(whole, draws, places)])
        with new_file(folder, draws, with_tar_checksums(data)) as path:
            expected = files_by_tarfile(path)
            for _, sample in samples_of(batchwell.tar.Samples(path)):
                key = sample.pop("__key__")
                for ending, content in sample.items():
                    assert content == expected.get(f"{key}.{ending}", content)

    return case


def tar_members(folder):
    texts = {"cls": b"12\n", "txt": "für".encode(), "json": b'{"a": [1, 2.5e3, {"b": null}], "c": "\\u00fc"}'}
    arrays = npy_files()

    def case(draws):
        ending = draws.choice([*texts, "npy", "npy", "npy"])
        data = damaged_npy(draws.choice(arrays), draws) if ending == "npy" else damaged(texts[ending], draws)
        shard = write_tar(folder / "a.tar", {f"a.{ending}": data}).read_bytes()
        with new_file(folder, draws, shard) as path:
            read_all(batchwell.tar.Samples(path))

    return case


def tar_indexes(folder):
    shards, index = [shard_at(folder / name) for name in ("a.tar", "b.tar")], folder / "a.index"
    with contextlib.redirect_stdout(io.StringIO()):
        command(["index", *map(str, shards), "-o", str(index)])
    expected, whole = read_all(batchwell.tar.Samples(shards)), index.read_bytes()
    preface, (line, tables) = whole[:12], zlib.decompress(whole[12:]).split(b"\n", 1)

    def samples_by(content):
        return read_all(batchwell.tar.Samples(shards, index=replace(index, content)))

    def with_checksum(line, tables):
        return preface + zlib.compress(line + b"\n" + tables)

    def in_the_file(draws):
        assert samples_by(damaged(whole, draws)) == expected

    def in_the_list(draws):
        odd_line = json.dumps(with_an_odd_value(json.loads(line), draws)).encode()
        assert (
            samples_by(with_checksum(draws.choice([odd_line] * 3 + [damaged(line, draws)]), tables))
            == expected
        )

    def in_the_tables(draws):
        """With its checksum mended, a table may be that of other samples, so there is nothing to compare."""
        samples_by(with_checksum(line, changed(tables, draws)))

    return lambda draws: draws.choice([in_the_file, *[in_the_list, in_the_tables] * 3])(draws)


def parquet_footers(folder):
    import pyarrow.parquet as pq

    columns = {"n": range(12), "text": list("abcdefghijkl"), "list": [[number] * 3 for number in range(12)]}
    whole = write_parquet(
        folder / "a.parquet", columns, 4, write_statistics=False, store_schema=False
    ).read_bytes()
    footer = range(len(whole) - 8 - pq.read_metadata(folder / "a.parquet").serialized_size, len(whole))

    def case(draws):
        with new_file(folder, draws, changed(whole, draws, footer)) as path:
            rows = batchwell.parquet.Rows(path, list(columns))
            rows.stored_blocks()
            assert len(rows) == 12
            read_all(rows)

    return case


def cached_indexes(folder):
    """They are disposable, so here even an error is a failure."""
    values = np.arange(400).reshape(40, 10)
    hdf5 = write_hdf5(folder / "a.h5", {f"{n}": row for n, row in enumerate(values[:4])}, compression="gzip")
    parquet = write_parquet(folder / "a.parquet", {"n": range(9)}, 4)
    shards = [shard_at(folder / "a.tar"), write_tar(folder / "b.tar", {"b.x": b"b"})]
    for path in (hdf5, parquet, *shards):
        os.utime(path, (0, 0))

    def all_samples():
        sources = (
            batchwell.hdf5.Keyed(hdf5),
            batchwell.parquet.Rows(parquet, "n"),
            batchwell.tar.Samples(shards),
        )
        return repr(list(map(read_all, sources)))

    expected = all_samples()
    indexes = [each for each in sorted((folder / "cache").rglob("*")) if each.is_file() and each.read_bytes()]
    wholes = [each.read_bytes() for each in indexes]
    assert len(indexes) == 4

    def case(draws):
        for each, whole in zip(indexes, wholes, strict=True):
            each.write_bytes(draws.choice([damaged(whole, draws), whole, whole, draws.choice(wholes)]))
        try:
            assert all_samples() == expected
        except DataError as error:
            raise AssertionError("a damaged index was not made anew") from error

    return case


def disk_cache(folder):
    """A damaged entry is a miss. A damaged ledger neither closes the cache nor lifts its limit."""
    room, entries = 6, {f"key {n}": Entry(f"etag {n}", bytes([n]) * 99) for n in range(8)}
    cache = DiskCache(str(folder / "objects"), room * 4096)

    def files():
        return [each for each in sorted((folder / "objects").rglob("*")) if each.is_file()]

    for key in list(entries)[:3]:
        cache.put(key, entries[key])
    wholes = {each: each.read_bytes() for each in files()}

    def case(draws):
        for each in files():
            each.unlink()
        for each, whole in wholes.items():
            each.write_bytes(
                draws.choice([damaged(whole, draws), whole, draws.choice(list(wholes.values()))])
            )
        assert all(cache.get(key) in (None, entry) for key, entry in entries.items())
        for key, entry in entries.items():
            cache.put(key, entry)
        assert sum(cache.get(key) == entry for key, entry in entries.items()) == room

    return case


def list_files(folder):
    (folder / "a b.jpg").write_bytes(jpeg())
    (folder / "ü.jpg").write_bytes(jpeg())
    texts = [
        "a b.jpg 1\nü.jpg 2\n" * 4,
        "# pictures\nü.jpg\na b.jpg\n",
        'path,label\r\n"a b.jpg",cat\r\nü.jpg,dog\r\n',
        'sep=;\nid;file;score\n1;ü.jpg;0,5\n2;"a b.jpg";1,25\n',
        "ü.jpg\t0.5\t1\n" * 3,
    ]
    wholes = [text.encode(encoding) for text in texts for encoding in ("utf-8", "utf-16", "cp1252")]
    listing = folder / "list.txt"

    def case(draws):
        pictures = batchwell.images.List(replace(listing, damaged(draws.choice(wholes), draws)))
        for index in range(len(pictures)):
            if pictures.sample_name(index).startswith(str(folder)):  # damage may make a path absolute
                pictures[index]

    return case


def lmdb_pages(folder):
    """Keys and values have no checksums, so changes spare them. Then no record may come out wrong."""
    records = {
        b"key-%03d-key" % n: b"value %03d;" % n * (500 if n % 20 == 0 else 1 + n % 9) for n in range(150)
    }
    files = []
    for version in FORMATS:
        whole = write_lmdb(
            folder / f"{version}.mdb", records, subdir=False, major_version=version
        ).read_bytes()
        structure = whole
        for part in itertools.chain(*records.items()):
            structure = structure.replace(part, bytes(len(part)))
        files.append((whole, np.flatnonzero(np.frombuffer(structure, np.uint8)), structure))

    def case(draws):
        whole, places, structure = draws.choice(files)
        data = np.frombuffer(changed(whole, draws, places), np.uint8).copy()
        is_content = np.frombuffer(whole, np.uint8) != np.frombuffer(structure, np.uint8)
        data[is_content] = np.frombuffer(whole, np.uint8)[is_content]
        if draws.random() < 0.1:  # a page that was never written, as a download in parts leaves it
            data.reshape(-1, 4096)[draws.choice(places) // 4096] = 0
        keys = draws.choice([None, draws.sample(sorted(records), 40)])
        with new_file(folder, draws, data.tobytes()) as path:
            source = batchwell.lmdb.Records(path, keys)
            for index, value in samples_of(source):
                assert source.key(index) == (keys or list(records))[index]
                expected = records[source.key(index)]
                # Only a record's node says how long it is, and padding hides small changes of that.
                shared = min(len(value), len(expected))
                assert value[:shared] == expected[:shared]
                assert abs(len(value) - len(expected)) <= (4096 if len(expected) > 4096 else 1)

    return case


def jpeg_structure(folder):
    from batchwell.images import baseline

    wholes = [
        jpeg(),
        jpeg(progressive=True),
        jpeg(subsampling=0, restart_marker_blocks=2),
        jpeg("L"),
        jpeg("CMYK"),
    ]
    crop = augment.Compose([augment.RandomResizedCrop(8)])
    (folder / "class").mkdir()
    path = replace(folder / "class" / "a.jpg", wholes[0])
    pictures = batchwell.images.Folder(folder, transform=crop)

    def case(draws):
        whole = draws.choice(wholes)
        head = draws.choice(
            [whole.index(b"\xff\xda") + 14, len(whole)]
        )  # the segments before the scan, or all
        data = damaged(whole[:head], draws) + whole[head:]
        baseline.is_whole_baseline(data)
        replace(path, data)
        pictures[0]
        batchwell.images.decode(path)

    pictures[0]  # so that nothing is compiled within a case
    return case


def png_masks(folder):
    from batchwell.images.decoding import read_file
    from batchwell.images.masks import decoded_mask

    rows = np.random.default_rng(0).integers(0, 5, (12, 1 + 9), np.uint8).tobytes()  # each with its filter

    def case(draws):
        parts = {"header": struct.pack(">II5B", 9, 12, 8, draws.choice([0, 3]), 0, 0, 0), "rows": rows}
        part = draws.choice(["header", "rows", "stream", "chunks", "file"])
        if part in parts:
            parts[part] = damaged(parts[part], draws)
        stream = zlib.compress(parts["rows"])
        if part == "stream":
            stream = damaged(stream, draws)
        chunks = [
            (b"IHDR", parts["header"]),
            (b"PLTE", bytes(768)),
            (b"IDAT", stream[:9]),
            (b"IDAT", stream[9:]),
        ]
        if part == "chunks":
            kind = draws.choice([b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf", b"iCCP", b"acTL"])
            chunks.insert(draws.randrange(5), (kind, draws.choice([b"", damaged(parts["header"], draws)])))
        whole = data = png_of([*chunks, (b"IEND", b"")])
        if part == "file":
            data = damaged(whole, draws)
        values = decoded_mask(read_file(str(replace(folder / "a.png", data)))).values
        try:
            image = Image.open(io.BytesIO(whole))
            expected = np.array(image)
        except Exception:
            return  # Pillow also minds chunks that bear on no value
        assert image.mode not in ("L", "P") or np.array_equal(values, expected)

    decoded_mask(read_file(str(replace(folder / "a.jpg", jpeg()))))
    return case


def npy_headers(folder):
    files = npy_files()

    def case(draws):
        path = replace(folder / "a.npy", damaged_npy(draws.choice(files), draws))
        rows = batchwell.arrays.Rows(path)
        rows.stored_blocks()
        for index, row in samples_of(rows):
            stored = np.load(path)[index : index + 1]
            assert np.array([row], stored.dtype).tobytes() == stored.tobytes() or stored.dtype.names

    return case


def token_files(folder):
    tokens = np.arange(15, dtype="<u2")
    llm_c = struct.pack("<iii1012x", 20240520, 1, len(tokens)) + tokens.tobytes()
    array = npy(tokens.astype("<i8").reshape(5, 3))

    def case(draws):
        data = draws.choice([changed(llm_c, draws, range(12)), damaged_npy(array, draws)])
        read_all(batchwell.arrays.Tokens(replace(folder / "a.bin", data), 4))

    return case


class Numbers(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(40))


class ResumableNumbers(torch.utils.data.IterableDataset):
    """Its own state is text, of which any will do: damage within it is not ours to judge."""

    done = ""

    def __iter__(self):
        while len(self.done) < 40:
            self.done += "x"
            yield len(self.done) - 1
        self.done = ""

    def state_dict(self):
        return self.done

    def load_state_dict(self, state):
        self.done = str(state)


def saved_state(folder):
    def mix():
        return batchwell.Mix({"a": DataLoader(range(40), 4, True, seed=0)}, steps=10)

    makers = [
        lambda: DataLoader(range(40), 4, True, seed=0),
        lambda: DataLoader(range(40), 4, True),
        lambda: DataLoader(range(40), 4, "blocks", seed=0),
        lambda: DataLoader(range(40), 4, True, seed=0, repeats=2),
        lambda: DataLoader(range(40), 4, True, seed=0, shard=(1, 2)),
        lambda: DataLoader(range(40), 4, True, seed=0, sizes=range(1, 41), batch_budget=99),
        lambda: DataLoader(range(40), 4, sampler=torch.utils.data.RandomSampler(range(40)), seed=0),
        lambda: DataLoader(Numbers(), 4, seed=0),
        lambda: DataLoader(ResumableNumbers(), 4, seed=0),
        mix,
    ]

    def case(draws):
        make = draws.choice(makers)
        torch.manual_seed(0)
        stopped, resumed = make(), make()
        list(itertools.islice(stopped, 2))
        try:
            resumed.load_state_dict(with_an_odd_value(stopped.state_dict(), draws))
            batches = [batch[1] if make is mix else batch for batch in resumed]
        except (ValueError, RuntimeError) as error:
            if "resum" in str(error).lower():
                raise Refused from error
            raise
        assert all(0 <= index < 40 for batch in batches for index in batch.tolist())
        make().load_state_dict(resumed.state_dict())

    return case


class Unlucky(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            raise ValueError("unlucky")
        return index


def failure_reports(folder):
    """A damaged pickle may do anything, so those are left whole."""
    with contextlib.suppress(ValueError):
        list(DataLoader(Unlucky(), 4, seed=0, num_workers=1))
    (path,) = (folder / "cache" / "reports").iterdir()
    report = json.loads(path.read_text())
    pickles = report.pop("pickles")

    def case(draws):
        kind = draws.choice(["exception", "crash", "hang"])
        odd = with_an_odd_value({**report, "failure": {**report["failure"], "kind": kind}}, draws)
        path.write_text(json.dumps({**odd, "pickles": pickles} if isinstance(odd, dict) else odd))
        with (
            open(folder / "output", "w") as output,
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(output),
        ):
            status = command(["replay", str(path)])
        if status == 2:
            raise DataError((folder / "output").read_text())

    return case


TARGETS = {
    target.__name__: target
    for target in [
        tar_shards,
        tar_members,
        tar_indexes,
        parquet_footers,
        cached_indexes,
        disk_cache,
        list_files,
        lmdb_pages,
        jpeg_structure,
        png_masks,
        npy_headers,
        token_files,
        saved_state,
        failure_reports,
    ]
}
