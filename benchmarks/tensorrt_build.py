"""The time and memory that the W4A16 plugin engine of Llama-3-8B takes to build, from shapes alone and with no GPU."""

import json
import re
import resource
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.models import MODELS
from lmkiln.artifacts.plans import ENGINE_FILE, PlanKey
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.rounding import outline
from lmkiln.pipeline.lowering import lower
from lmkiln.source import SourceModel


def unreadable() -> torch.Tensor:
    raise AssertionError("a plan must be built from shapes alone")


def main() -> None:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        source = SourceModel.open(str(MODELS["llama-3-8b"].write_config(Path(folder))))
        graph = outline(source.graph(random_weights=True, device=torch.device("cpu")), Awq.in_groups(128))
        for value in graph.initializers.values():
            value.const_value.load = unreadable
        job = LoweringJob(
            PlanKey("tensorrt", "sm_86", 1, "float16", 16), source.decoder.context, Path(folder), lambda share: None
        )
        lowered = lower(graph, job)
    # Not getrusage, whose peak for this process begins at its parent's.
    own = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    kib = int(own) + resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    figures = {
        "seconds": time.perf_counter() - start,
        "peak_gb": kib / 2**20,
        "engine_mb": len(lowered.files[ENGINE_FILE]) / 1e6,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()} | {"ops": lowered.ops}))


if __name__ == "__main__":
    main()
