"""Draws the README's plot from the tables in docs/benchmarks.md. It needs matplotlib."""

import argparse
import re
from pathlib import Path

import matplotlib.pyplot as plt

# The label and the colour of each row that is drawn, by how its first cell begins.
ENGINES = {
    "lmkiln |": ("lmkiln", "#0072b2"),
    "lmkiln `--act-bits 8`": ("lmkiln --act-bits 8", "#56b4e9"),
    "vLLM 0.26.0": ("vLLM 0.26.0", "#e69f00"),
    "LMDeploy 0.18.0": ("LMDeploy 0.18.0", "#777777"),
}
LOADS = ("1 client", "16 clients", "64 clients", "256 clients", "Prefill of 2,048")


def even_batches(page: str) -> dict[str, list[int]]:
    """Each engine's tokens/s at each load."""
    rows = page[page.index("**Even batches**") :].splitlines()
    found = {start: next(row for row in rows if row.startswith(f"| {start}")) for start in ENGINES}
    cells = {start: row.split("|")[2 : 2 + len(LOADS)] for start, row in found.items()}
    return {start: [int(re.sub(r"\D", "", cell)) for cell in row] for start, row in cells.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    output, speeds = parser.parse_args().output, even_batches(Path("docs/benchmarks.md").read_text("utf-8"))
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lmkiln", "font.size": 9}
    figure, panels = plt.subplots(1, len(LOADS), figsize=(9, 2.9), layout="constrained")
    labels, colours = zip(*ENGINES.values(), strict=True)
    for index, (axes, load) in enumerate(zip(panels, LOADS, strict=True)):
        bars = axes.bar(labels, [each[index] for each in speeds.values()], color=colours)
        axes.bar_label(bars, fmt="{:,.0f}", fontsize=7.5)
        axes.set(xlabel=load, xticks=[], yticks=[])
        axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle("Llama-3.1-8B in AWQ, over HTTP on one H200, in tokens/s")
    figure.legend(bars, labels, loc="outside lower center", ncols=len(ENGINES), frameon=False)
    figure.savefig(output, metadata={"Date": None})


if __name__ == "__main__":
    main()
