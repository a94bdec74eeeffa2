"""The peers: cuBLAS float16, and Humming W4A16 (vLLM's quantised GEMM; `pip install humming-kernels`).

Their Llama-3-8B is one CUDA graph of those linears, fused glue and SDPA attention. It pays for no scheduler and no
paging, so it stands in for a serving engine at its best. It is not vLLM or LMDeploy themselves.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks.models import MODELS
from benchmarks.timing import random

MODEL = MODELS["llama-3-8b"]
HIDDEN, FFN, HEADS, KV_HEADS, HEAD_DIM = MODEL.hidden, MODEL.intermediate, MODEL.heads, MODEL.kv_heads, MODEL.head_dim
CONTEXT = 512

Linear = Callable[[torch.Tensor], torch.Tensor]


def cublas(n: int, k: int) -> Linear:
    weight = random(n, k, std=0.02)
    return lambda x: F.linear(x, weight)


def humming(n: int, k: int) -> Linear:
    from humming.layer import HummingLayer

    config = {"dtype": "uint4", "group_size": 128, "has_zero_point": True}
    layer = HummingLayer(shape_n=n, shape_k=k, weight_config=config, torch_dtype=torch.half).cuda()
    layer.load_from_unquantized(random(n, k, std=0.02))
    layer.transform()
    return layer


@torch.compile(dynamic=True)
def add_norm(residual: torch.Tensor, x: torch.Tensor, gain: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    residual = residual + x
    return residual, F.rms_norm(residual, (HIDDEN,), gain)


@torch.compile(dynamic=True)
def swiglu(x: torch.Tensor) -> torch.Tensor:
    return F.silu(x[:, :FFN]) * x[:, FFN:]


@torch.compile(dynamic=True)
def rotate(qkv: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = qkv[:, : (HEADS + KV_HEADS) * HEAD_DIM].view(-1, HEADS + KV_HEADS, HEAD_DIM).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def forward(layers: list[dict[str, Linear]], head: Linear, rows: int, decode: bool) -> Callable[[], torch.Tensor]:
    """One step over `rows` tokens: that many sequences decoding, or one prompt being prefilled."""
    embedded, gain = random(rows, HIDDEN), random(HIDDEN)
    cos, sin = random(rows, 1, HEAD_DIM // 2), random(rows, 1, HEAD_DIM // 2)
    caches = [random(2, rows if decode else 1, KV_HEADS, CONTEXT, HEAD_DIM) for _ in layers]

    def attend(qkv: torch.Tensor, cache: torch.Tensor) -> torch.Tensor:
        q, k = rotate(qkv, cos, sin).split([HEADS, KV_HEADS], 1)
        v = qkv[:, -KV_HEADS * HEAD_DIM :].view(rows, KV_HEADS, HEAD_DIM)
        if decode:
            cache[0, :, :, -1], cache[1, :, :, -1] = k, v
            # A group's query heads stand in for query positions, so each KV head is read once.
            out = F.scaled_dot_product_attention(q.view(rows, KV_HEADS, -1, HEAD_DIM), cache[0], cache[1])
            return out.reshape(rows, HIDDEN)
        q, k, v = (t.transpose(0, 1)[None] for t in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out[0].transpose(0, 1).reshape(rows, HIDDEN)

    def step() -> torch.Tensor:
        residual, x = embedded, embedded.clone()
        for layer, cache in zip(layers, caches, strict=True):
            residual, x = add_norm(residual, x, gain)
            residual, x = add_norm(residual, layer["o"](attend(layer["qkv"](x), cache)), gain)
            x = layer["down"](swiglu(layer["gate_up"](x)))
        x = add_norm(residual, x, gain)[1]
        return head(x if decode else x[-1:]).argmax(-1)

    return step
