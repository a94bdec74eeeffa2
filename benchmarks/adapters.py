"""Decoding with adapters, against an artifact of the same weights that has no room for any, in one run."""

import argparse
import contextlib
import json
import tempfile
from pathlib import Path

import safetensors.torch
import torch

from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.bench import time_decode, time_prefill
from lmkiln.runtime.loader import LoadedModel, load_model

ADAPTERS, CONTEXT, PREFILL = 8, 512, 2048
BATCHES = (1, 16, 64)


def write_adapter(folder: Path, files: PlanFiles) -> Path:
    """With random factors of the plan's rank, on every linear."""
    rank, tensors = files.key.lora_rank, {}
    for site in files.plan.adapter_sites.values():
        for module, outputs in site.modules.items():
            tensors[f"{module}.lora_A.weight"] = torch.randn(rank, site.inputs).half() * site.inputs**-0.5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, rank).half() * 0.01
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return folder


def speeds(model: LoadedModel, adapters: int) -> dict[str, float]:
    found = {f"batch {batch}": time_decode(model, batch, CONTEXT, adapters).tokens_per_s for batch in BATCHES}
    return found | {"prefill": time_prefill(model, PREFILL, adapters).tokens_per_s}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plain", type=Path)
    parser.add_argument("roomy", type=Path, help="compiled with --lora-rank")
    arguments = parser.parse_args()
    with contextlib.closing(load_model(arguments.plain)) as model:
        plain = speeds(model, adapters=0)
    print(json.dumps({"tokens/s with no room": {name: round(speed) for name, speed in plain.items()}}), flush=True)
    del model
    torch.cuda.empty_cache()

    artifact = Artifact(arguments.roomy)
    with tempfile.TemporaryDirectory() as temporary:  # each slot has a copy of its own, so one adapter will do for all
        folder = write_adapter(Path(temporary), PlanFiles(artifact, artifact.manifest.plans[0]))
        model = load_model(arguments.roomy, adapters=dict.fromkeys(map(str, range(ADAPTERS)), folder))
    for count in (0, 1, ADAPTERS):
        ratios = {name: round(speed / plain[name], 3) for name, speed in speeds(model, count).items()}
        print(json.dumps({f"with {count} adapters in use": ratios}), flush=True)


if __name__ == "__main__":
    main()
