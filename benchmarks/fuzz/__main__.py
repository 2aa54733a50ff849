"""Each case runs under a cap on time and on memory. Cases are seeded, so a failure's number repeats it."""

import argparse

from benchmarks.fuzz.runner import fuzz
from benchmarks.fuzz.targets import TARGETS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", help=", ".join(TARGETS))
    parser.add_argument("--cases", type=int, default=3000, help="for each target")
    parser.add_argument("--first", type=int, default=0, help="the number of the first case")
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"there is no target {min(unknown)}")
    chosen = arguments.targets or TARGETS
    numbers = range(arguments.first, arguments.first + arguments.cases)
    failed = [name for name in chosen if not fuzz(TARGETS[name], numbers)]
    print(f"{len(numbers):,} cases for each of {len(chosen)} targets. Failed: {', '.join(failed) or 'none'}")
    return int(bool(failed))


raise SystemExit(main())
