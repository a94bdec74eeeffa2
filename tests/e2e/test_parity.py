"""Every family, quantisation, KV precision and target against transformers, over prefill and decode."""

import itertools

import pytest

from lmkiln.artifacts.attention import KV_BITS
from tests.support import checkpoints, models
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER
from tests.support.parity import check_parity

METHODS = ["none", "awq", "smoothquant"]
CASES = list(itertools.product(models.ALL_FAMILIES, [*METHODS, "gptq_act_order"]))
BASE_CASES = [(family, quant) for family, quant in CASES if family not in models.VARIANTS]
IMPORTED = {"gptq_act_order": {}, "w8a8": {"floats": ["k_proj"], "head": True}}


@pytest.fixture
def check(checkpoint, tmp_path):
    def run(family, quant, dtype, kv_bits, **options):
        source = checkpoint(family)
        if quant == "fp8_block":
            source, quant = checkpoints.make_fp8(tmp_path / "model", family), "none"
        if quant in IMPORTED:
            source, quant = checkpoints.make_quantised(tmp_path / "model", quant, family, **IMPORTED[quant]), "none"
        check_parity(source, tmp_path / "out", quant, dtype, kv_bits, **options)

    return run


@pytest.mark.parametrize(
    ("family", "quant", "dtype"),
    [
        *((family, quant, "float32") for family, quant in CASES),
        *((family, quant, "float16") for family in ("llama", "qwen2", "qwen3") for quant in ("none", "awq")),
        ("mistral", "smoothquant", "float16"),
        ("internlm2", "gptq_act_order", "float16"),
        ("llama", "w8a8", "float16"),
        ("llama", "fp8_block", "float32"),
        ("qwen2", "fp8", "float16"),
    ],
)
def test_onnx(check, family, quant, dtype):
    check(family, quant, dtype, KV_BITS, target="onnx")


@pytest.mark.parametrize(
    ("card", "family", "quant", "dtype", "kv_bits"),
    [
        *(GPU.param(family, quant, "float16", KV_BITS) for family, quant in [*BASE_CASES, ("llama", "w8a8")]),
        *(GPU.param(family, quant, "bfloat16", (16,)) for family, quant in BASE_CASES),
        *(GPU.param(family, quant, "float16", KV_BITS) for family in models.VARIANTS for quant in METHODS),
        *(GPU.param(family, "gptq_act_order", "float16", (16,)) for family in models.VARIANTS),
        GPU.param("gemma3_text", "awq", "bfloat16", (16,)),
        *(card.param("qwen3", "awq", "float16", KV_BITS) for card in OLDER),
        *(card.param("llama", "fp8_block", "float16", (16,)) for card in (GPU, *OLDER)),
        *(card.param("qwen2", "fp8", "float16", (16,)) for card in (GPU, *OLDER)),
        GPU.param("gemma3_text", "fp8", "bfloat16", KV_BITS),
        GPU.param("glm4", "fp8_block", "bfloat16", (8,)),
        EMULATED_HOPPER.param("llama", "awq", "float16", (16,)),
        EMULATED_HOPPER.param("qwen2", "none", "float16", (16,)),
        EMULATED_HOPPER.param("qwen2", "fp8", "float16", (16,)),
        EMULATED_AMPERE.param("qwen3", "none", "bfloat16", (16,)),
        EMULATED_AMPERE.param("gemma3_text", "awq", "float16", (16,)),
        EMULATED_AMPERE.param("phi3", "none", "float16", (8,)),
        EMULATED_AMPERE.param("mistral", "gptq_act_order", "float16", (4,)),
    ],
)
def test_cuda(check, monkeypatch, card, family, quant, dtype, kv_bits):
    architecture, _ = card.enter(monkeypatch)
    check(family, quant, dtype, kv_bits, target="cuda", arch=architecture.name)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "kv_bits"), [("float16", KV_BITS), ("bfloat16", (16,))])
@pytest.mark.parametrize(("family", "head_dim"), [("qwen3", 128), ("gemma3_text", 256), ("glm4", 128), ("llama", 96)])
def test_cuda_with_the_heads_of_large_models(tmp_path, family, head_dim, dtype, kv_bits):
    scale = {"query_pre_attn_scalar": head_dim} if family == "gemma3_text" else {}
    model = models.make_model(tmp_path / "model", family, head_dim=head_dim, **scale)
    check_parity(model, tmp_path / "out", "none", dtype, kv_bits, target="cuda")
