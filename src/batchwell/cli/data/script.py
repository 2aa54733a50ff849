"""The code that `inspect` prints, and the form of the text round it."""

from __future__ import annotations

from dataclasses import dataclass

from tqdm import tqdm

MOST_BATCH_BYTES = 256 << 20
_LARGEST_WINDOW = 1 << 30
NO_SCRIPT = {"code": "", "script": ""}


@dataclass(frozen=True, slots=True)
class Script:
    """A dataset, and a loader that makes batches of it."""

    dataset: str
    """An expression that needs no name but `batchwell`."""
    sample_bytes: int
    stacks: bool = True
    """False where samples differ in shape, or hold what a tensor cannot."""
    has_bad_samples: bool = False
    window: int | None = None
    """For a shuffle of blocks, where a full one would decode far more than it returns."""
    other_datasets: tuple[str, ...] = ()
    """Whole statements, which may use `dataset`."""

    def facts(self) -> dict[str, str]:
        """`code` is the line that makes the dataset, and `script` all lines."""
        code = f"dataset = {self.dataset}"
        lines = ["import batchwell", code, *self.other_datasets, f"loader = {self._loader()}"]
        return {"code": code, "script": "\n".join(lines)}

    def _loader(self) -> str:
        batch_size = 32
        while batch_size > 1 and batch_size * self.sample_bytes > MOST_BATCH_BYTES:
            batch_size //= 2
        shuffle = "shuffle=True"
        if self.window:
            shuffle = f'shuffle="blocks", shuffle_window={min(self.window, _LARGEST_WINDOW):_}'
        arguments = ["dataset", f"batch_size={batch_size}", shuffle, "seed=0"]
        if not self.stacks:
            arguments.append("collate_fn=list")
        if self.has_bad_samples:
            arguments += ['on_error="skip"', "max_errors=None"]
        return call("DataLoader", *arguments)


def call(name: str, *arguments: str) -> str:
    """The code that calls `batchwell.<name>` with `arguments`, which are code too."""
    return f"batchwell.{name}({', '.join(arguments)})"


def table_lines(rows: list[list[str]]) -> list[str]:
    """With the cells of each column one below the other."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def in_bytes(size: int) -> str:
    """Such as "212MiB"."""
    if size < 1000:
        return f"{size} B"
    return str(tqdm.format_sizeof(size, "iB", 1024)).replace("kiB", "KiB")


def closing_lines(notes: list[str], script: str) -> list[str]:
    """How the text for every kind of data ends."""
    lines = [f"Note: {note}" for note in notes]
    if script:
        lines += ["", "Load it with:", *(f"  {line}" for line in script.split("\n"))]
    return lines
