"""`batchwell index SHARDS -o INDEX`."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from batchwell import DataError
from batchwell.cli.terminal import printable
from batchwell.storage import contents
from batchwell.storage.paths import expand_paths
from batchwell.storage.url import is_url
from batchwell.tar.index_file import MAGIC, index_bytes
from batchwell.tar.samples import indexed_shards
from batchwell.tar.shard_table import ShardTable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command's options."""
    parser.add_argument(
        "shards", nargs="+", metavar="SHARDS", help='paths, URLs or patterns such as "train-{000..127}.tar"'
    )
    parser.add_argument(
        "-o", "--output", default="shards.index", help="the local file to write (default: shards.index)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Index the shards, and write the file that `tar.Samples(index=...)` reads."""
    _require_writable(arguments.output)
    shards = indexed_shards(list(dict.fromkeys(expand_paths(arguments.shards))))
    _write(Path(arguments.output), index_bytes(shards))
    samples = sum(len(ShardTable.from_bytes(table).member_counts) for _, table in shards)
    print(printable(f"Wrote {arguments.output}: {samples:,} samples, shards: {len(shards):,}."))
    print(printable(f"Use it with: batchwell.tar.Samples(..., index={arguments.output!r})"))
    return 0


def _require_writable(output: str) -> None:
    """Before the long wait."""
    if is_url(output):
        raise DataError("the index is written to a local file, which you can then upload")
    if os.path.lexists(output) and contents.read(output, 0, len(MAGIC)) != MAGIC:
        raise DataError(f"{output}: it exists and is not an index, so it is left as it is")
    if not os.access(Path(output).parent, os.W_OK):
        raise DataError(f"{output}: its folder does not exist or cannot be written to")


def _write(path: Path, content: bytes) -> None:
    """It appears whole or not at all."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError as error:
        raise DataError(f"{path}: cannot be written: {error.strerror}") from None
    finally:
        draft.unlink(missing_ok=True)
