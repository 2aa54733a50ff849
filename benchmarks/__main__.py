"""`python -m benchmarks [ROW ...]`: measure rows and print them."""

import argparse
import json
from pathlib import Path

from batchwell.storage.cache_folder import cache_folder
from benchmarks.harness import all_workloads, measure_row


def main():
    workloads = all_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(workloads)}")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", action="append", help="only contenders whose name holds this; repeatable")
    parser.add_argument("--save", type=Path, help="a JSON file in which to update the measured rows")
    arguments = parser.parse_args()
    for name in arguments.rows or workloads:
        workload = workloads[name]
        if reason := workload.missing():
            print(f"{name}: skipped, {reason}")
            continue
        result = measure_row(workload, prepared_folder(workload), arguments.rounds, arguments.only)
        print_row(name, result)
        if arguments.save:
            saved = json.loads(arguments.save.read_text()) if arguments.save.exists() else {}
            arguments.save.write_text(json.dumps({**saved, name: result}, indent=1) + "\n")


def prepared_folder(workload):
    folder = cache_folder("benchmarks") / workload.name
    if not (folder / ".complete").exists():
        folder.mkdir(exist_ok=True)
        workload.prepare(folder)
        (folder / ".complete").touch()
    return folder


def print_row(name, result):
    print(name)
    for contender, figures in result["contenders"].items():
        print(f"  {contender:28} {figures['rate']:14,.1f} samples/s {figures['cpu_us']:12,.2f} µs CPU each")
    if "floor" in result:
        print(f"  {'floor':28} {result['floor']:14,.1f} samples/s")
    if "ratio" in result:
        low, high = result["spread"]
        verdict = "met" if result["ratio"] >= result["target"] else "MISSED"
        print(
            f"  {result['ratio']:.2f}x ({low:.2f} to {high:.2f}) over {result['against']}; "
            f"target {result['target']}x {verdict}",
            flush=True,
        )


if __name__ == "__main__":
    main()
