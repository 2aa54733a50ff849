"""`python -m benchmarks.publish`: draw results.json, and write its tables into the docs."""

import json
import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
OWN_DATASET = ("big", "many", "tiny-numpy", "tiny-tensors")
SOURCES = ("rows-plain", "rows-gzip", "rows-auto", "keyed", "events", "tokens", "images", "images-ra")
RECIPES = ("deit", "dino", "segmentation")
COLD = ("remote-files", "remote-tar", "tar", "parquet", "blocks")
FAMILIES = {
    "local": "a local list",
    "torch": "torch",
    "grain": "Grain",
    "spdl": "SPDL",
    "dali": "DALI",
    "albumentations": "Albumentations",
    "webdataset": "WebDataset",
    "litdata": "LitData",
    "datasets": "datasets",
    "datasets-streamed": "datasets, streamed",
    "h5py": "h5py",
}
HEADLINES = {
    "big": "your own Dataset of large tensors, over torch",
    "many": "your own Dataset of many small tensors, over torch",
    "rows-plain": "rows of HDF5, over h5py in the fastest other loader",
    "deit": "DeiT's augmentation, over timm",
    "dino": "DINO's ten views, over torchvision",
    "remote-files": "photographs from a server 30 ms away, over the same from a local disk",
}


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(result, family):
    for name, measured in result["contenders"].items():
        if name.partition("/")[0] == family:
            setting = name.partition("/")[2].replace(" workers", "w").split(" thread")[0]
            return f"{figure(measured['rate'])} ({setting})"
    return ""


def table(results, extra):
    """`extra` is a further family of ours to show, and its heading."""
    families = [name for name in FAMILIES if any(cell(result, name) for result in results.values())]
    headings = ["row", "batchwell", *extra.values(), *map(FAMILIES.get, families), "CPU µs: ours, theirs"]
    lines = [[*headings, "ratio (spread)", "target"], ["---"] * (len(headings) + 2)]
    for row, result in results.items():
        ours = next(name for name in result["contenders"] if name.startswith("batchwell/"))
        cpu = ", ".join(figure(result["contenders"][name]["cpu_us"]) for name in (ours, result["against"]))
        ratio = f"**{figure(result['ratio'])}x** ({' to '.join(map(figure, result['spread']))})"
        target = f"{result['target']:g}x" + ("" if result["ratio"] >= result["target"] else ", missed")
        lines.append(
            [row, *(cell(result, name) for name in ("batchwell", *extra, *families)), cpu, ratio, target]
        )
    return as_markdown(lines)


def floor_table(results):
    lines = [["row", "floor", "batchwell reaches", "a loader at the floor would have", "target"], ["---"] * 5]
    for row, result in results.items():
        rates = {name: each["rate"] for name, each in result["contenders"].items()}
        ours, floor = next(rates[name] for name in rates if name.startswith("batchwell/")), result["floor"]
        most = f"{figure(floor / rates[result['against']])}x"
        lines.append([row, figure(floor), f"{ours / floor:.0%}", most, f"{result['target']:g}x"])
    return as_markdown(lines)


def headline_table(results):
    rows = [[work, f"**{figure(results[row]['ratio'])}x**"] for row, work in HEADLINES.items()]
    return as_markdown(
        [["samples per second, on two cores", "[ratio](docs/performance.md)"], ["---"] * 2, *rows]
    )


def write_into(path, tables):
    page = path.read_text()
    for name, text in tables.items():
        page = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{text}\n\n\2", page, flags=re.DOTALL)
    path.write_text(page)


def as_markdown(lines):
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def draw(groups):
    plot, panels = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for panel, (title, results) in zip(panels, groups.items(), strict=True):
        ratios = [result["ratio"] for result in results.values()]
        bars = panel.barh(list(results), [ratio - 1 for ratio in ratios], left=1, color="#2a7ab0", height=0.6)
        panel.bar_label(bars, [f"{figure(ratio)}x" for ratio in ratios], padding=3)
        panel.set(
            xscale="log", xlim=(1, 3 * max(ratios)), xlabel="samples per second, as a multiple (log scale)"
        )
        panel.xaxis.set_major_formatter("{x:g}x")
        panel.set_title(title, fontsize=11)
        panel.spines[["top", "right"]].set_visible(False)
        panel.invert_yaxis()
    plot.savefig(DOCS / "speed.png", dpi=110)


def main():
    results = json.loads(Path(__file__).with_name("results.json").read_text())
    groups = [OWN_DATASET, SOURCES, RECIPES, COLD]
    own, sources, recipes, cold = ({row: results[row] for row in rows} for rows in groups)
    alone = {row: results[f"{row}-0"] for row in OWN_DATASET}
    tables = {
        "own": table(own, {"batchwell+seed": "with `seed=`"}),
        "alone": table(alone, {}),
        "sources": table(sources, {"batchwell-first-epoch": "first epoch"}),
        "recipes": table(recipes, {}),
        "cold": table(cold, {}),
        "floors": floor_table({row: result for row, result in (own | sources).items() if "floor" in result}),
    }
    write_into(DOCS / "performance.md", tables)
    write_into(DOCS.parent / "README.md", {"headline": headline_table(results)})
    draw(
        {
            "Your Dataset, one import changed: over torch": own,
            "Sources and recipes: over the fastest peer": sources | recipes,
        }
    )


if __name__ == "__main__":
    main()
