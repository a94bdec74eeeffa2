"""Qwen3.5's and Qwen3-Next's checkpoints: each way that they are stored, quantised and exported."""

import json
import re

import pytest
import safetensors.torch
import torch
import transformers

import lmkiln
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.frontend.models.config import parse_config
from lmkiln.compiler.ir import ops
from lmkiln.compiler.ir.graph import nodes_of
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.passes.quantise.weight_only import weight_only
from lmkiln.source import SourceModel
from lmkiln.verify.source_check import SWITCH, compare_with_transformers
from tests.conftest import QUICK_AWQ
from tests.interface import test_export as exports
from tests.interface.test_export import weights_alone  # noqa: F401 - a fixture
from tests.interface.test_source_check import DECODER, compared
from tests.support import checkpoints, models
from tests.support.frontend import CPU, TOKENS, assert_matches_transformers, graph_of, logits_of

SMALL = ["in_proj_a", "in_proj_b", "_gate"]  # linears that quantisers leave in float
TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}


@pytest.mark.parametrize("family", models.HYBRIDS)
def test_a_compile_compares_each_layer_with_transformers(checkpoint, monkeypatch, family):
    monkeypatch.delenv(SWITCH)
    assert compared(checkpoint(family)) == (DECODER,)


@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_5_moe"])
def test_a_nested_decoder_with_its_tower_and_draft_layers_left_out(tmp_path, monkeypatch, kind):
    monkeypatch.delenv(SWITCH)
    text = models.text_config(f"{kind}_text", **models.HYBRIDS[f"{kind}_text"]).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(TOWER))
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    models.save_randomised(model, tmp_path, save_original_format=False)
    models.edit_weights(tmp_path, lambda weights: weights.update({"mtp.fc.weight": torch.ones(2, 2)}))
    graph = (source := SourceModel.open(str(tmp_path), text_only=True)).graph(False, CPU)
    assert models.worst_row_error(logits_of(graph), models.transformers_logits(model, TOKENS)) < 1e-5
    assert compare_with_transformers(source, graph, None, TOKENS, CPU) == (DECODER,)


@pytest.mark.parametrize(
    ("scheme", "family", "floats", "settings"),
    [
        ("awq", "qwen3_5_text", [], {"linear_num_value_heads": 8}),
        ("gptq_unshared_orders", "qwen3_5_text", SMALL, {}),
        ("gptq_v2", "qwen3_5_moe_text", [*SMALL, "in_proj_z", "k_proj"], {}),
        ("w8a8", "qwen3_next", SMALL, {}),
    ],
)
def test_quantised_checkpoints(tmp_path, scheme, family, floats, settings):
    assert_matches_transformers(checkpoints.make_quantised(tmp_path, scheme, family, floats=floats, **settings))


def test_block_fp8_with_the_small_projections_in_float(tmp_path, monkeypatch):
    """As Qwen publishes it. The writer takes the modules whose names end in `_proj`, so they are renamed for it."""
    read, write = models.read_weights, models.write_weights

    def renamed(tensors, pattern, replacement):
        return {re.sub(pattern, replacement, name): x for name, x in tensors.items()}

    with monkeypatch.context() as patch:
        patch.setattr(models, "read_weights", lambda at: renamed(read(at), r"in_proj_(qkv|z)\.", r"in_\1_proj."))
        patch.setattr(models, "write_weights", lambda at, x: write(at, renamed(x, r"in_(qkv|z)_proj", r"in_proj_\1")))
        checkpoints.make_fp8(tmp_path, "qwen3_5_text")
    (tmp_path / models.ORACLE / models.ROUNDED).unlink()
    graph, oracle = weight_only(graph_of(tmp_path)), models.transformers_model(tmp_path)
    assert {node.name for node, op in nodes_of(graph, ops.Linear) if not op.quantised} == {"logits"}
    assert models.worst_row_error(logits_of(graph), models.transformers_logits(oracle, TOKENS)) < 1e-5


@pytest.mark.parametrize(
    ("family", "quant", "most", "rounding"),
    [
        ("qwen3_next", "awq", 0.3, 1e-5),
        ("qwen3_5_text", "smoothquant", 0.06, 0.06),
        ("qwen3_5_moe_text", "fp8", 0.2, 1e-5),
    ],
)
def test_quantised_here_and_exported(weights_alone, tmp_path, family, quant, most, rounding):  # noqa: F811
    """Large gains give the scales something to do. Every expert is chosen, so that no near-tie can flip."""

    def add_outliers(weights):
        for name in (
            name for name in weights if name.endswith(("0.input_layernorm.weight", "linear_attn.norm.weight"))
        ):
            weights[name][::16] += 8

    experts = {"num_experts": 2} if "num_experts" in models.HYBRIDS[family] else {}
    models.edit_weights(source := models.make_model(tmp_path / "model", family, **experts), add_outliers)
    artifact = weights_alone(source, **({} if quant == "fp8" else QUICK_AWQ | {"calib_samples": 2}) | {"quant": quant})
    graph = stored_graph(Artifact(artifact))
    assert {node.name for node, op in nodes_of(graph, ops.Linear) if not op.quantised} == {"logits"}
    errors = row_errors(logits_of(weight_only(graph)), logits_of(graph_of(source)))
    assert errors.median() < most
    if quant != "fp8":
        folds = safetensors.torch.load(Artifact(artifact).read("folds.safetensors"))
        assert folds["layers.0.qkvz.input_scales"].std() > 0.1
        assert torch.equal(folds["layers.0.ba.input_scales"], folds["layers.0.attention_norm.output_scales"])
        assert torch.equal(folds["layers.0.delta_out.input_scales"][:32], folds["layers.0.delta_norm.output_scales"])
    export = lmkiln.export(artifact, tmp_path / "export")
    exports.assert_comes_back(artifact, export, inexact="norm.weight")
    if quant == "awq":
        exports.decompress(export)
    exports.assert_transformers_agrees(artifact, export, rounding)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"output_gate_type": "sigmoid"}, 'output_gate_type to "sigmoid", which lmkiln does not implement'),
        ({"attn_output_gate": False}, "attn_output_gate to false, which"),
        ({"layer_types": ["linear_attention", "sliding_attention"]}, "sets layer_types to"),
        ({"layer_types": ["linear_attention"]}, "has 2 layers, but its layer_types lists 1"),
        ({"linear_num_value_heads": 5}, "5 linear value heads, which its 2 key heads do not divide"),
        ({"linear_conv_kernel_dim": 1}, "must be an integer from 2 up"),
    ],
)
def test_a_config_is_refused(checkpoint, change, message):
    with pytest.raises(lmkiln.UsageError, match=message):
        parse_config(json.loads((checkpoint("qwen3_5_text") / "config.json").read_text()) | change)
