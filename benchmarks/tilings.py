"""Checks and times many tilings of each W4A16 shape, beside the one that lmkiln chooses. Prints JSON Lines."""

import argparse
import dataclasses
import functools
import itertools
import json
import math
import multiprocessing
from collections.abc import Iterator

import torch

from benchmarks import w4a16
from benchmarks.models import MODELS
from benchmarks.timing import copies_to_defeat_l2, random, replay_us
from lmkiln.errors import CheckError
from lmkiln.plugins import nvrtc
from lmkiln.plugins.architectures import Architecture, local_architecture
from lmkiln.plugins.dispatch import Dispatcher
from lmkiln.plugins.launches import Routine
from lmkiln.plugins.routines.tilings import GemmShape, MmaTiling, Tiling, WgmmaTiling
from lmkiln.plugins.routines.w4a16 import ROW_LIMITS, choose_tiling
from lmkiln.plugins.routines.w4a16 import w4a16 as routine_for
from lmkiln.plugins.sources import KernelSet


def outlines(shape: GemmShape, rows: int, architecture: Architecture) -> Iterator[Tiling]:
    if rows <= 32:
        for splits, blocks, team_warps, warps in itertools.product((1, 2, 4), (1, 2), (1, 2, 4), (4, 8, 16)):
            tiles = math.ceil(shape.features / 16 * splits / (architecture.processors * blocks * team_warps))
            if tiles * math.ceil(rows / 8) * warps * blocks <= 120 and tiles <= 8 and (splits == 1 or rows > 4):
                sizes = {"tiles": tiles, "team_warps": team_warps, "teams": warps // team_warps}
                yield MmaTiling(rows=rows, splits=splits, stages=8, blocks_per_sm=blocks, **sizes)
    if architecture.has_wgmma and rows >= 16:
        for tiles, warpgroups, blocks, splits in itertools.product((1, 2), (1, 2, 3), (1, 2), (1, 2, 3, 4, 6)):
            sizes = {"rows": min(rows, 128), "tiles": tiles, "warpgroups": warpgroups}
            tiling = WgmmaTiling(splits=splits, stages=8, blocks_per_sm=blocks, **sizes)
            if tiling.worker_registers * warpgroups + 24 <= 512 // blocks and warpgroups * blocks > 1:
                yield tiling


def candidates(architecture: Architecture, shape: GemmShape, rows: int) -> Iterator[Tiling]:
    for tiling in outlines(shape, rows, architecture):
        blocks, slots = tiling.patches(shape, rows) * tiling.splits, architecture.processors * tiling.blocks_per_sm
        if blocks < 0.7 * architecture.processors or (tiling.splits > 1 and blocks > slots):
            continue
        steps = math.ceil(shape.chunks / tiling.parts)
        for stages in range(min(tiling.stages, max(steps, 2)), 1, -1):
            deepest = dataclasses.replace(tiling, stages=stages)
            if (deepest.shared_bytes(shape) + 1024) * tiling.blocks_per_sm <= architecture.shared_bytes + 1024:
                yield deepest
                break


def build(job: tuple[Architecture, GemmShape, int, Tiling]) -> tuple[Routine, bytes] | None:
    architecture, shape, rows, tiling = job
    kernels = KernelSet(architecture, "float16")
    routine = routine_for(kernels, shape, {rows: tiling})
    try:
        binary = nvrtc.compile_source(*kernels.sources.values(), architecture.compiler_target)
    except CheckError:  # too few registers
        return None
    return routine, binary.content


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, nargs="+", default=["llama-3-8b"])
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 256, 2048])
    arguments = parser.parse_args()
    architecture = local_architecture()
    jobs = []
    for model, rows in itertools.product(arguments.model, arguments.rows):
        limit = next(limit for limit in ROW_LIMITS if limit is None or limit >= rows)
        for shape in MODELS[model].linears(gated=True).values():
            tilings = dict.fromkeys([choose_tiling(architecture, shape, limit), *candidates(architecture, shape, rows)])
            jobs += [(architecture, shape, rows, tiling) for tiling in tilings]

    @functools.lru_cache(1)
    def problem(shape: GemmShape, rows: int) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
        weight, x = w4a16.random_weight(shape), random(rows, shape.depth)
        expected = x.float() @ weight.dequantise().T
        if shape.gated:
            expected = torch.nn.functional.silu(expected.chunk(2, 1)[0]) * expected.chunk(2, 1)[1]
        laid_out = w4a16.records(shape, weight)
        return x, [laid_out.clone() for _ in range(copies_to_defeat_l2(shape.features * shape.depth))], expected

    with multiprocessing.get_context("forkserver").Pool(multiprocessing.cpu_count() - 1) as pool:
        for (_, shape, rows, tiling), built in zip(jobs, pool.imap(build, jobs), strict=True):
            if built is None:
                continue
            x, copies, expected = problem(shape, rows)
            linear = w4a16.Linear(Dispatcher(built[0], lambda name, cubin=built[1]: cubin))
            error = float((linear(x, copies[0]) - expected).abs().max() / expected.abs().max())
            time = replay_us([functools.partial(linear, x, weights) for weights in copies], repeats=5)
            result = {"shape": [shape.features, shape.depth], "m": rows, "us": round(time, 2), "error": round(error, 5)}
            print(json.dumps(result | dataclasses.asdict(tiling)), flush=True)


if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["lmkiln.plugins.routines.w4a16"])
    main()
