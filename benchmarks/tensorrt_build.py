"""The time and memory that the W4A16 plugin engine of Llama-3-8B takes to build, from shapes alone and with no GPU."""

import json
import resource
import tempfile
import time
from pathlib import Path

import onnx_ir as ir
import torch

from benchmarks.models import MODELS
from lmkiln.artifacts.plans import ENGINE_FILE, PlanKey
from lmkiln.compiler.backends.base import Job
from lmkiln.compiler.backends.tensorrt import BACKEND
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.ops import W4A16Linear
from lmkiln.compiler.ir.weights import Weight
from lmkiln.passes.fusion import fuse
from lmkiln.passes.rounding import is_quantisable
from lmkiln.source import SourceModel


def unreadable() -> torch.Tensor:
    raise AssertionError("a plan must be built from shapes alone")


def quantise_shapes(graph: ir.Graph) -> None:
    for linear in list(filter(is_quantisable, graph)):
        x, weight = graphs.inputs_of(linear)
        n, k = graphs.shape_of(weight)
        fields = {"codes": (k // 2, torch.uint8), "scales": (k // 128, torch.half), "zeros": (k // 128, torch.uint8)}
        weights = (
            Weight(f"{linear.name}.{name}", (n, width), dtype, unreadable) for name, (width, dtype) in fields.items()
        )
        inputs = [x, *(graphs.add_weight(graph, part) for part in weights)]
        graphs.replace([linear], graphs.make_node(W4A16Linear(128), inputs, linear.name), linear.outputs)
    for value in graph.initializers.values():
        value.const_value.load = unreadable


def main() -> None:
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        source = SourceModel.open(str(MODELS["llama-3-8b"].write_config(Path(folder))))
        graph = source.graph(random_weights=True, device=torch.device("cpu"))
        quantise_shapes(graph)
        job = Job(
            PlanKey("tensorrt", "sm_86", 1, "float16", 16), source.config.context, Path(folder), lambda share: None
        )
        lowered = BACKEND.lower(fuse(graph, BACKEND.fusions), job)
    kib = sum(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    figures = {
        "seconds": time.perf_counter() - start,
        "peak_gb": kib / 2**20,
        "engine_mb": len(lowered.files[ENGINE_FILE]) / 1e6,
    }
    print(json.dumps({name: round(value, 2) for name, value in figures.items()} | {"ops": lowered.ops}))


if __name__ == "__main__":
    main()
