"""Every family, quantisation and target against transformers, over prefill and decode."""

import pytest

from tests import models
from tests.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER
from tests.parity import check_parity


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("quant", ["none", "awq"])
@pytest.mark.parametrize("family", models.FAMILIES)
def test_onnx(checkpoint, tmp_path, family, quant, dtype):
    check_parity(checkpoint(family), tmp_path, quant, dtype, target="onnx")


@pytest.mark.parametrize(
    ("card", "family", "quant", "dtype"),
    [
        *(GPU.param(f, q, d) for f in models.FAMILIES for q in ("none", "awq") for d in ("float16", "bfloat16")),
        *(card.param("qwen3", "awq", "float16") for card in OLDER),
        EMULATED_HOPPER.param("llama", "awq", "float16"),
        EMULATED_HOPPER.param("qwen2", "none", "float16"),
        EMULATED_AMPERE.param("qwen3", "none", "bfloat16"),
    ],
)
def test_cuda(checkpoint, tmp_path, monkeypatch, card, family, quant, dtype):
    architecture, _ = card.enter(monkeypatch)
    check_parity(checkpoint(family), tmp_path, quant, dtype, target="cuda", arch=architecture.name)
