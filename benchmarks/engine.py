"""Tokens a second through the real engine loop, on random weights.

Llama-3-8B in W4A16 is compared with the peers. Other models and precisions are compared with our own float16 build.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import lmkiln
from benchmarks import peers
from benchmarks.models import MODELS
from lmkiln.plugins.cuda.architectures import local_gpu
from lmkiln.plugins.cuda.timing import replay_us
from lmkiln.runtime.bench import time_decode, time_prefill
from lmkiln.runtime.loader import load_model

BATCHES = (1, 16, 64, 256)
PREFILL = 2048


def ours(name: str, quant: str, folder: Path) -> dict[str, int]:
    artifact = folder / f"{name}-{quant}"
    if not artifact.exists():
        config = MODELS[name].write_config(folder / name)
        lmkiln.compile(config, artifact, quant=quant, target="cuda", kv_bits=16, random_weights=True)
    model = load_model(artifact)
    speeds = {str(batch): time_decode(model, batch, peers.CONTEXT).tokens_per_s for batch in BATCHES}
    speeds["prefill"] = time_prefill(model, PREFILL).tokens_per_s
    return {load: round(speed) for load, speed in speeds.items()}


@torch.no_grad()
def peer(make: Callable[[int, int], peers.Linear]) -> dict[str, int]:
    model = peers.MODEL
    head = peers.cublas(model.vocabulary, model.hidden)
    layers = [{name: make(s.n, s.k) for name, s in model.linears().items()} for _ in range(model.layers)]
    loads = {str(batch): (batch, True) for batch in BATCHES} | {"prefill": (PREFILL, False)}
    return {
        load: round(1e6 * rows / replay_us([peers.forward(layers, head, rows, decode)]))
        for load, (rows, decode) in loads.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS, nargs="?", default="llama-3-8b")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the artifacts between runs")
    parser.add_argument("--quant", choices=["awq", "smoothquant", "fp8"], default="awq")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        quantised = ours(arguments.model, arguments.quant, folder)
        if MODELS[arguments.model] == peers.MODEL and arguments.quant == "awq":
            others = {make.__name__: peer(make) for make in (peers.cublas, peers.humming)}
        else:
            others = {"lmkiln float16": ours(arguments.model, "none", folder)}
    ratios = {
        load: round(speed / max(other[load] for other in others.values()), 2) for load, speed in quantised.items()
    }
    speeds = {"lmkiln": quantised, **others}
    print(json.dumps({"card": str(local_gpu()), "tokens_per_s": speeds, "against_the_fastest_other": ratios}))


if __name__ == "__main__":
    main()
