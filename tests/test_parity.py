"""Every family, quantisation and target against transformers, over prefill and decode."""

import pytest

import lmkiln
from tests import models
from tests.conftest import QUICK_AWQ
from tests.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER

# The worst row's relative error.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}


def check_parity(source, output, quant, dtype, **options):
    lmkiln.compile(source, output, dtype=dtype, **(QUICK_AWQ if quant == "awq" else {}), **options)
    oracle = models.transformers_model(source, output if quant == "awq" else None)
    tokens = models.some_tokens(70)
    with lmkiln.load(output) as engine:
        error = models.worst_row_error(engine.logits(tokens, prefill=60), models.transformers_logits(oracle, tokens))
        assert error < TOLERANCE[dtype]

        # Through the scheduler, each chosen token is the oracle's best, or ties with it.
        prompts = [models.some_tokens(length, seed=length) for length in (1, 5, 66)]
        for prompt, done in zip(prompts, engine.generate(prompts, max_tokens=6, ignore_eos=True), strict=True):
            logits = models.transformers_logits(oracle, prompt + done.token_ids)[len(prompt) - 1 : -1, :258]
            chosen = logits[range(6), done.token_ids]
            assert (logits.max(-1).values - chosen).max() <= 4 * TOLERANCE[dtype] * logits.std()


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
