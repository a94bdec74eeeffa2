"""Mixtures of experts, compiled and run, against transformers."""

import functools
import shutil

import onnx_ir
import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import ONNX_FILE
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder
from lmkiln.reports import summary
from tests.conftest import QUICK_AWQ
from tests.support import checkpoints, models
from tests.support.parity import TOLERANCE, check_parity

TOKENS = models.some_tokens(70)
EXACT = {"target": "onnx", "dtype": "float32", "kv_bits": 16}


def check_ranks(source, artifact, sharing, quantised=False):
    """`sharing` says how each degree shares the experts."""
    oracle = models.transformers_model(source, artifact if quantised else None, types=[])
    expected = models.transformers_logits(oracle, TOKENS)
    for tp in sharing:
        with lmkiln.load(artifact, tp=tp) as engine:
            assert models.worst_row_error(engine.logits(TOKENS, prefill=66), expected) < TOLERANCE["float32"], tp
    assert {plan["tp"]: "".join(plan["experts"]) for plan in summary.as_json(Artifact(artifact))["plans"]} == sharing


@pytest.mark.parametrize(
    ("family", "of_two", "of_three"),
    [
        ("qwen3_moe", "split", "dealt"),
        ("qwen2_moe", "split", "dealt"),
        ("mixtral", "split", "split"),
        ("granitemoe", "dealt", "split"),
        ("glm4_moe", "split", "dealt"),
    ],
)
def test_each_family_on_one_two_and_three_ranks(kept_ranks, checkpoint, tmp_path, family, of_two, of_three):
    lmkiln.compile(checkpoint(family), tmp_path, tp=[1, 2, 3], **EXACT)
    check_ranks(checkpoint(family), tmp_path, {1: "", 2: of_two, 3: of_three})
    assert "each expert is split among the ranks" in summary.as_text(Artifact(tmp_path), with_ops=True)


def test_act_order_experts_on_several_ranks(kept_ranks, tmp_path):
    source = checkpoints.make_quantised(tmp_path / "model", "gptq_act_order", "qwen3_moe", 64)
    check_ranks(source, lmkiln.compile(source, tmp_path / "out", tp=[2, 3], **EXACT), {2: "split", 3: "dealt"})


def test_gpt_oss_in_mxfp4_on_one_two_and_three_ranks(kept_ranks, tmp_path):
    source = checkpoints.make_mxfp4(tmp_path / "model")
    artifact = lmkiln.compile(source, tmp_path / "out", tp=[1, 2, 3], **EXACT)
    check_ranks(source, artifact, {1: "", 2: "split", 3: "dealt"})
    with lmkiln.load(lmkiln.compile(artifact, tmp_path / "fast", target="onnx", kv_bits=8), kv_bits=8) as engine:
        expected = models.transformers_logits(models.transformers_model(source), TOKENS)
        assert row_errors(torch.from_numpy(engine.logits(TOKENS)), expected).median() < 0.03


def test_fp8_blocks_that_no_split_fits(kept_ranks, tmp_path):
    """The routed experts are dealt out, and the one shared expert runs whole on every rank."""
    widths = {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
    source = checkpoints.make_fp8(tmp_path / "model", "qwen2_moe", **widths)
    check_ranks(source, lmkiln.compile(source, tmp_path / "out", tp=2, **EXACT), {2: "dealt"})


@pytest.mark.parametrize(
    ("family", "quant"),
    [("qwen2_moe", "awq"), ("glm4_moe", "awq"), ("mixtral", "smoothquant"), ("granitemoe", "fp8"), ("gpt_oss", "awq")],
)
def test_quantised_here(checkpoint, tmp_path, family, quant):
    check_parity(checkpoint(family), tmp_path, quant, "float32", target="onnx")


def test_an_idle_experts_rows_are_reduced_over_a_positive_axis(checkpoint, tmp_path):
    """ONNX Runtime 1.30 gives the wrong shape for a negative axis of an empty tensor. Later releases hide that."""
    lmkiln.compile(checkpoint("mixtral"), tmp_path, **EXACT | QUICK_AWQ | {"quant": "smoothquant"})
    [path] = tmp_path.rglob(ONNX_FILE)
    peaks = [node for node in onnx_ir.load(path).graph if node.op_type == "ReduceMax"]
    assert {int(node.inputs[1].const_value.numpy()[0]) for node in peaks} == {1}


def test_a_width_of_2880_in_half_precision(tmp_path):
    """Every expert is chosen, so no near-tie can flip."""
    sizes = {"intermediate_size": 2880, "num_local_experts": 2, "num_hidden_layers": 1}
    source = checkpoints.make_quantised(tmp_path / "model", "gptq", "mixtral", 128, **sizes)
    check_parity(source, tmp_path / "out", "none", "float16", target="onnx")


def test_an_engine_without_plugins_is_refused_before_the_weights_are_fetched(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(ModelFolder, "fetch_weights", lambda self: pytest.fail("it fetched them"))
    with pytest.raises(lmkiln.UsageError, match="which --no-plugins leaves out"):
        lmkiln.compile(checkpoint("mixtral"), tmp_path / "out", target="tensorrt", no_plugins=True)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    """probed(plan) is an artifact of 24 experts. No text is routed to the last two, whose correction is far too low."""
    source = models.make_model(tmp_path_factory.mktemp("model"), "glm4_moe", n_routed_experts=24)
    models.edit_weights(
        source, lambda weights: weights["model.layers.1.mlp.gate.e_score_correction_bias"][22:].fill_(-9)
    )
    plans = {"float16": {"dtype": "float16"}, "int8 products": QUICK_AWQ}
    return functools.cache(
        lambda plan: lmkiln.compile(source, tmp_path_factory.mktemp("out"), target="onnx", kv_bits=16, **plans[plan])
    )


def swap_two_experts(name, x):
    if ".experts." not in name:
        return x
    by_expert = x.unflatten(0, (1 + ("gate_up" in name), 24, -1))
    return by_expert[:, [*range(22), 23, 22]].flatten(0, 2)


def scale_rows(endings, rows, factor):
    def fault(name, x):
        if name.endswith(endings):
            (x := x.clone())[rows] *= factor
        return x

    return fault


DOWN = ("experts.down.weight", "experts.down.scales")
FAULTS = {
    "two swapped experts": (swap_two_experts, "the output of expert 2[23] "),
    "a zeroed expert": (scale_rows(DOWN, slice(-128, None), 0), "the output of expert 23 "),
    "an expert that is a sixth too small": (scale_rows(DOWN, slice(128, 256), 5 / 6), "the output of expert 1 "),
    "a lost router": (scale_rows("route.weight", slice(None), 0), "the router's weight"),
    "one lost row of a router": (scale_rows("route.weight", 7, 0), "the router's weight"),
    "a lost correction": (scale_rows("route.correction", slice(None), 0), "the router's weight"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("plan", ["float16", "int8 products"])
def test_the_probes_refuse(probed, monkeypatch, plan, fault):
    artifact, (change, message), original = probed(plan), FAULTS[fault], Artifact.tensor
    monkeypatch.setattr(Artifact, "tensor", lambda self, name, cut=None: change(name, original(self, name)))
    with pytest.raises(lmkiln.CheckError, match=f"failed its probes on cpu in layers.1.experts: {message}"):
        lmkiln.load(artifact)


@pytest.mark.parametrize("plan", ["float16", "int8 products"])
def test_the_probes_pass_a_right_plan_and_those_added_later(probed, tmp_path, plan):
    artifact = lmkiln.compile(
        shutil.copytree(probed(plan), tmp_path / "out"), tmp_path / "out", target="onnx", kv_bits=4
    )
    for kv_bits in (16, 4):
        with lmkiln.load(artifact, kv_bits=kv_bits) as engine:
            assert torch.from_numpy(engine.logits(TOKENS)).isfinite().all()


def test_the_probes_pass_a_near_tie_that_falls_the_other_way(tmp_path, monkeypatch):
    """Two experts' rows of the router are equal, and the device's rounding favours the later."""
    name, source = "layers.0.route.weight", models.make_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=1)
    models.edit_weights(
        source, lambda weights: (router := weights["model.layers.0.mlp.gate.weight"])[1].copy_(router[0])
    )
    artifact, original = lmkiln.compile(source, tmp_path / "out", **EXACT), Artifact.tensor
    with lmkiln.load(artifact) as engine:
        before = engine.logits(TOKENS)
    nudge = scale_rows(name, 1, 1 + 1e-6)
    monkeypatch.setattr(Artifact, "tensor", lambda self, name, cut=None: nudge(name, original(self, name)))
    with lmkiln.load(artifact) as engine:
        assert models.worst_row_error(engine.logits(TOKENS), torch.from_numpy(before)) > 0.05
