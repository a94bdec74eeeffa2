"""Draws what `benchmarks.gemm` printed, from stdin, against the card's limit. It needs matplotlib."""

import argparse
import json
import sys

import matplotlib.pyplot as plt
import numpy as np

from benchmarks.models import MODELS

LINES = {
    "cublas": ("cuBLAS float16", "#777777"),
    "humming": ("Humming W4A16", "#e69f00"),
    "lmkiln": ("lmkiln W4A16", "#0072b2"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output")
    parser.add_argument("--tflops", type=float, required=True, help="the card's rated dense float16 arithmetic")
    arguments, results = parser.parse_args(), json.load(sys.stdin)
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "lmkiln"}
    figure, axes = plt.subplots(figsize=(6.4, 3.8), layout="constrained")
    rows = [int(count) for count in results["microseconds"]["lmkiln"]]
    for name, (label, colour) in LINES.items():
        axes.loglog(rows, results["microseconds"][name].values(), "o-", color=colour, label=label)

    weights = sum(shape.n * shape.k for shape in MODELS["llama-3-8b"].linears().values())
    row_us = 2 * weights / arguments.tflops / 1e6
    corners = np.array([rows[0], results["reading_us"] / row_us, rows[-1]])
    limit = np.maximum(results["reading_us"], corners * row_us)
    axes.loglog(corners, limit, "k:", label="Limit: reading 4-bit weights, then arithmetic")

    ticks = [25, 50, 100, 200, 400, 800]
    axes.set(title=f"One Llama-3-8B layer's GEMMs, {results['card']}", xlabel="Rows", ylabel="µs (lower is faster)")
    axes.set_xticks(rows, map(str, rows))
    axes.set_yticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(arguments.output, metadata={"Date": None})


if __name__ == "__main__":
    main()
