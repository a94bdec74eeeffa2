"""Seconds to calibrate one layer of Llama-3-8B's shapes, with random weights and tokens."""

import argparse
import dataclasses
import json
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.models import MODELS, Model
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.base import CalibratedQuantiser
from lmkiln.passes.quantise.calibration import calibrate
from lmkiln.passes.quantise.distributed import init_distributed
from lmkiln.passes.quantise.journal import Journal
from lmkiln.passes.quantise.refine import refine
from lmkiln.passes.quantise.smoothquant import SmoothQuant
from lmkiln.source import SourceModel

SCHEMES = {
    "awq": Awq.in_groups(128),
    "awq --no-compensation": Awq.in_groups(128, compensate=False),
    "awq --refine": Awq.in_groups(128),
    "smoothquant": SmoothQuant(),
}


def one_layer(model: Model, quantiser: CalibratedQuantiser, samples: list[list[int]], refined: bool) -> float:
    """Of two layers, the one that is done second, as the other pays for starting the libraries. Disk is included."""
    forward: list[float] = []
    marks: list[float] = []
    with tempfile.TemporaryDirectory() as folder, init_distributed("benchmark") as ranks:
        source = SourceModel.open(str(dataclasses.replace(model, layers=2).write_config(Path(folder))))
        graph, journal = source.graph(True, ranks.device), Journal(Path(folder, "journal"), "benchmark")
        calibrate(graph, quantiser, samples, journal, ranks, lambda share: forward.append(time.perf_counter()))
        seconds = forward[-1] - forward[-3]  # a layer is two blocks
        if refined:  # it runs forward through the embedding and the layers, and ends by going back through the first
            refine(graph, quantiser, samples, journal, ranks, lambda share: marks.append(time.perf_counter()), False)
            seconds += (marks[4] - marks[2]) + (marks[-1] - marks[-3])
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=128)
    parser.add_argument("--length", type=int, default=512)
    arguments = parser.parse_args()
    model = MODELS["llama-3-8b"]
    samples = torch.randint(model.vocabulary, (arguments.samples, arguments.length)).tolist()
    for name, quantiser in SCHEMES.items():
        seconds = one_layer(model, quantiser, samples, refined="--refine" in name)
        print(json.dumps({"scheme": name, "seconds": round(seconds, 2)}), flush=True)


if __name__ == "__main__":
    main()
