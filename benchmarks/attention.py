"""One Llama-3-8B layer's attention at each cache precision: microseconds, and the rate at which decode reads."""

import functools
import itertools
import json

import torch

from benchmarks.timing import random
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.artifacts.plans import PAGE_TABLE, POSITIONS, QUERY_STARTS, pages_for
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import local_architecture, local_gpu
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.cuda.launcher import Launcher
from lmkiln.plugins.cuda.timing import replay_us
from lmkiln.plugins.ops.attention import PAGE_SIZE, attention, cached_width
from lmkiln.runtime.executors.batch import Batch, PackedBatch, SeqSlice

LOADS = {  # each sequence's cached and new tokens
    "decode 1 x 512": [(511, 1)],
    "decode 1 x 32768": [(32767, 1)],
    "decode 64 x 666": [(665, 1)] * 64,
    "decode 63 x 200 and 30000": [(199, 1)] * 63 + [(29999, 1)],
    "decode 64 x 4096": [(4095, 1)] * 64,
    "prefill 2048": [(0, 2048)],
    "prefill 2048 after 14336": [(14336, 2048)],
}


def time_load(launcher: Launcher, shape: AttentionSpec, load: list[tuple[int, int]]) -> dict:
    counts = [pages_for(cached + new, PAGE_SIZE) for cached, new in load]
    *firsts, pages = [0, *itertools.accumulate(counts)]
    seqs = [
        SeqSlice([0] * new, cached, range(first, first + count))
        for (cached, new), first, count in zip(load, firsts, counts, strict=True)
    ]
    packed = PackedBatch(batch := Batch(seqs), batch.page_table, {PAGE_TABLE: max(counts)}, pinned=False)
    views = packed.views(packed.host.cuda())
    paging = [views[POSITIONS], views[QUERY_STARTS], views[PAGE_TABLE]]
    qkv = random(len(paging[0]), (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    out = random(len(qkv), shape.heads * shape.head_dim)
    workspace = torch.zeros(launcher.routine.workspace_bytes, dtype=torch.uint8, device="cuda")
    caches = [random(pages, 2, shape.kv_heads, PAGE_SIZE, cached_width(shape), std=0.1) for _ in range(8)]

    def attend(cache: torch.Tensor) -> torch.Tensor:
        inputs = [qkv, cache, *paging]
        sizes = launcher.sizes([x.shape for x in inputs])
        launcher.run([x.data_ptr() for x in (*inputs, out)], sizes, workspace.data_ptr(), driver.current_stream())
        return out

    time = replay_us([functools.partial(attend, cache) for cache in caches])
    read = sum(cached for cached, _ in load) * caches[0][0].nbytes / PAGE_SIZE
    return {"us": round(time, 1)} | ({"tb_per_s": round(read / time / 1e6, 2)} if len(qkv) == len(load) else {})


def main() -> None:
    results = {}
    for bits in (16, 8, 4):
        kernels, shape = (
            KernelSet(local_architecture(), "float16"),
            AttentionSpec(32, 8, 128, 128**-0.5, frequencies=(0.5,) * 64, kv_bits=bits),
        )
        launcher = Launcher(attention(kernels, shape), kernels.build().__getitem__)
        results[f"kv{bits}"] = {name: time_load(launcher, shape, load) for name, load in LOADS.items()}
    print(json.dumps({"card": str(local_gpu()), **results}))


if __name__ == "__main__":
    main()
