"""`python -m benchmarks.chaos`"""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.chaos.rounds import run_chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="go on until this many")
    parser.add_argument("--seconds", type=float, default=0, help="and for at least this long")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        outcome = run_chaos(Path(folder), arguments.faults, random.Random(arguments.seed), arguments.seconds)
    for kind, count in outcome.faults.most_common():
        print(f"{count:7,} {kind}")
    print(
        f"{outcome.faults.total():,} faults, {outcome.restarts:,} restarts, "
        f"{outcome.batches:,} batches: all as in a calm run"
    )


if __name__ == "__main__":
    main()
