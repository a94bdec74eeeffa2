"""Each rank's plan for large models, from their configs alone: how even the ranks are, and what the build takes.

python -m benchmarks.shard_plans Qwen/QwQ-32B --tp 2 --target tensorrt
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.tensorrt_build import unreadable
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.passes.tensor_parallel import partition
from lmkiln.pipeline import lowering
from lmkiln.source import SourceModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names or folders")
    parser.add_argument("--tp", type=int, nargs="+", default=[2, 3, 4, 8])
    parser.add_argument("--target", default="cuda")
    arguments = parser.parse_args()
    for model in arguments.models:
        source = SourceModel.open(model)
        graph = source.graph(random_weights=True, device=torch.device("cpu"))
        for value in graph.initializers.values():
            value.const_value.load = unreadable
        for degree in arguments.tp:
            ranks = [rank.graph.initializers.values() for rank in partition(graph, degree)]
            sizes = [sum(value.const_value.nbytes for value in weights) for weights in ranks]
            key = PlanKey(arguments.target, None if arguments.target == "onnx" else "sm_86", degree, "float16", 16)
            start = time.perf_counter()
            with tempfile.TemporaryDirectory() as folder:
                writer, context = ArtifactWriter(Path(folder)), source.decoder.context
                lowering.check_plans(graph, [key])
                job = LoweringJob(key, context, Path(folder), lambda share: None)
                lowering.build_plan(graph, job, writer, {})
            figures = {
                "largest_rank_gb": round(max(sizes) / 1e9, 2),
                "over_mean_percent": round(100 * (max(sizes) * degree / sum(sizes) - 1), 1),
                "files": len(writer.files),
                "seconds": round(time.perf_counter() - start),
            }
            print(json.dumps({"model": source.folder.name, "plan": str(key), **figures}), flush=True)


if __name__ == "__main__":
    main()
