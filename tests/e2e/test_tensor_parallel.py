"""Real ranks against one, over prefill and decode."""

import pytest
import torch

import lmkiln
from tests.conftest import QUICK_AWQ
from tests.support import checkpoints, models

TOKENS = models.some_tokens(70)
# The worst row's relative error, where activations stay floats, and where each rank rounds its own part of them.
EXACT, W8A8, ROUNDED_CACHE = 1e-4, 0.04, {8: 0.005, 4: 0.05}
# Three groups of 128 in the MLP, and one in the output projection: no degree here keeps them all whole.
AWKWARD = {"intermediate_size": 384}

CASES = {
    "float": (lambda folder: models.make_model(folder, "llama"), {}),
    "float-tied-head": (lambda folder: models.make_model(folder, "qwen2"), {}),
    "awq": (lambda folder: models.make_model(folder, "llama", **AWKWARD), QUICK_AWQ | {"quant_head": True}),
    "awq-imported": (lambda folder: checkpoints.make_quantised(folder, "awq", "qwen2", 128, **AWKWARD), {}),
    "gptq-act-order": (
        lambda folder: checkpoints.make_quantised(folder, "gptq_act_order", "llama", 128, **AWKWARD),
        {},
    ),
    "fp8": (lambda folder: checkpoints.make_fp8(folder), {}),
    "w8a8": (lambda folder: checkpoints.make_quantised(folder, "w8a8"), {}),
}


def error_against_one_rank(artifact, tp, **options):
    logits = []
    for degree in (1, tp):
        with lmkiln.load(artifact, tp=degree, **options) as engine:
            logits.append(torch.from_numpy(engine.logits(TOKENS, prefill=60)))
    return models.worst_row_error(logits[1], logits[0])


@pytest.mark.parametrize("case", CASES)
def test_two_three_and_four_ranks_give_the_logits_of_one(kept_ranks, tmp_path, case):
    make, options = CASES[case]
    precisions = [16, 8, 4] if case == "awq" else [16]
    settings = {"target": "onnx", "dtype": "float32", "tp": [1, 2, 3, 4], "kv_bits": precisions, **options}
    artifact = lmkiln.compile(make(tmp_path / "model"), tmp_path / "out", **settings)
    for bits in precisions:
        for tp in (2, 3, 4):
            error = error_against_one_rank(artifact, tp, kv_bits=bits)
            assert error < (W8A8 if case == "w8a8" else ROUNDED_CACHE.get(bits, EXACT)), (bits, tp)


@pytest.mark.parametrize("family", models.VARIANTS)
def test_each_variant_on_three_ranks(kept_ranks, checkpoint, tmp_path, family):
    lmkiln.compile(checkpoint(family), tmp_path, target="onnx", dtype="float32", tp=[1, 3], kv_bits=16, **QUICK_AWQ)
    assert error_against_one_rank(tmp_path, 3) < EXACT


def test_half_precision(kept_ranks, checkpoint, tmp_path):
    lmkiln.compile(checkpoint("qwen3"), tmp_path, target="onnx", dtype="float16", tp=[1, 3], kv_bits=16)
    assert error_against_one_rank(tmp_path, 3) < 5e-3


def test_a_batch_through_the_scheduler(kept_ranks, divided_artifact):
    prompts = [models.some_tokens(length, seed=length) for length in (1, 5, 66, 200)]
    with lmkiln.load(divided_artifact) as one, lmkiln.load(divided_artifact, tp=3) as three:
        answers = [engine.generate(prompts, max_tokens=8, temperature=0, ignore_eos=True) for engine in (one, three)]
    assert answers[0] == answers[1]
