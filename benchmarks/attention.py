"""One Llama-3-8B layer's attention at each cache precision: microseconds, and the rate at which decode reads."""

import functools
import json

import torch

from benchmarks.timing import random
from lmkiln.artifacts.attention import AttentionSpec
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.cuda.architectures import local_architecture, local_gpu
from lmkiln.plugins.cuda.codegen import KernelSet
from lmkiln.plugins.cuda.launcher import Launcher
from lmkiln.plugins.cuda.timing import replay_us
from lmkiln.plugins.ops.attention import PAGE_SIZE, attention, cached_width

LOADS = {  # sequences, and each one's cached and new tokens
    "decode 1 x 512": (1, 511, 1),
    "decode 1 x 32768": (1, 32767, 1),
    "decode 64 x 512": (64, 511, 1),
    "decode 64 x 4096": (64, 4095, 1),
    "prefill 2048": (1, 0, 2048),
    "prefill 2048 after 14336": (1, 14336, 2048),
}


def time_load(launcher: Launcher, shape: AttentionSpec, sequences: int, cached: int, new: int) -> dict:
    integers = functools.partial(torch.arange, dtype=torch.int32, device="cuda")
    pages = sequences * (cached + new) // PAGE_SIZE
    paging = [integers(cached, cached + new).repeat(sequences), new * integers(sequences + 1), integers(pages)]
    paging[-1] = paging[-1].view(sequences, -1)
    qkv = random(sequences * new, (shape.heads + 2 * shape.kv_heads) * shape.head_dim)
    out = random(len(qkv), shape.heads * shape.head_dim)
    workspace = torch.zeros(launcher.routine.workspace_bytes, dtype=torch.uint8, device="cuda")
    caches = [random(pages, 2, shape.kv_heads, PAGE_SIZE, cached_width(shape), std=0.1) for _ in range(8)]

    def attend(cache: torch.Tensor) -> torch.Tensor:
        inputs = [qkv, cache, *paging]
        sizes = launcher.sizes([x.shape for x in inputs])
        launcher.run([x.data_ptr() for x in (*inputs, out)], sizes, workspace.data_ptr(), driver.current_stream())
        return out

    time = replay_us([functools.partial(attend, cache) for cache in caches])
    return {"us": round(time, 1)} | ({"tb_per_s": round(caches[0].nbytes / time / 1e6, 2)} if new == 1 else {})


def main() -> None:
    results = {}
    for bits in (16, 8, 4):
        kernels, shape = (
            KernelSet(local_architecture(), "float16"),
            AttentionSpec(32, 8, 128, 128**-0.5, frequencies=(0.5,) * 64, kv_bits=bits),
        )
        launcher = Launcher(attention(kernels, shape), kernels.build().__getitem__)
        results[f"kv{bits}"] = {name: time_load(launcher, shape, *load) for name, load in LOADS.items()}
    print(json.dumps({"card": str(local_gpu()), **results}))


if __name__ == "__main__":
    main()
