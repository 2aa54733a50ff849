"""`batchwell run`: starts an unedited script, in which `takeover` puts our loader under torch's name."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from batchwell.cli.takeover import FLAGS_VARIABLE
from batchwell.libraries.extras import require
from batchwell.loader.options import Options

_LOADER_OPTIONS = ("seed", "on_error", "threads", "transform_on")
_BAD_INPUT = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the command's arguments."""
    parser.allow_abbrev = False  # or the script's own `--t` would be refused as ambiguous
    parser.add_argument(
        "--fast",
        action="store_true",
        help="convert the pipelines of torchvision's and timm's image datasets, and decode for them",
    )
    parser.add_argument("--seed", type=int, help="make each loader's order and draws repeatable")
    parser.add_argument("--on-error", choices=["raise", "skip", "replace"], help="for a bad sample")
    parser.add_argument("--threads", type=int, help="samples that each worker reads at once")
    parser.add_argument(
        "--transform-on",
        choices=["cpu", "gpu", "auto"],
        help="where pipelines run. Batches then arrive on the current CUDA device",
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "script", nargs=argparse.PARSER, help="the training script, and the arguments that are passed to it"
    )


def run(arguments: argparse.Namespace) -> int:
    """Become the script, with a start-up module on its path that calls `take_over`."""
    options = {name: value for name in _LOADER_OPTIONS if (value := getattr(arguments, name)) is not None}
    try:  # now, and not when the script has built its model
        Options(**options).check(dataset=None)
        if arguments.fast:
            require("simplejpeg", "images")
    except (ValueError, RuntimeError, ModuleNotFoundError) as error:
        print(f"batchwell run: {error}", file=sys.stderr)
        return _BAD_INPUT
    paths = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        FLAGS_VARIABLE: json.dumps({"fast": arguments.fast, "options": options}),
    }
    command = [sys.executable, *arguments.script]
    if arguments.is_module:
        command.insert(1, "-m")
    if os.name == "posix":
        os.execve(sys.executable, command, environment)  # signals are then the script's own
    return subprocess.call(command, env=environment)
