"""Gemma 4, dense, as a mixture, and small, against transformers."""

import functools
import json

import pytest
import torch
import transformers

import lmkiln
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.backends.targets import TARGETS, VALUE_NORMS
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder
from lmkiln.compiler.frontend.models.config import parse_config
from lmkiln.compiler.ir.evaluator import split_into_blocks
from lmkiln.compiler.ir.linears import linears_of
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.passes.quantise.kv_cache import quantise_cache
from lmkiln.verify.source_check import SWITCH
from tests.conftest import QUICK_AWQ
from tests.interface import test_export as exports
from tests.interface.test_export import weights_alone  # noqa: F401 - a fixture
from tests.interface.test_source_check import DECODER, compared
from tests.support import checkpoints, models
from tests.support.frontend import TOKENS, graph_of, logits_of
from tests.support.parity import check_cuts

EXACT = {"target": "onnx", "dtype": "float32", "kv_bits": 16}


@pytest.fixture(scope="module")
def compiled(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda family: lmkiln.compile(checkpoint(family), tmp_path_factory.mktemp(family), tp=[1, 2], **EXACT)
    )


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("family", models.GEMMA4)
def test_prefill_at_awkward_cuts_and_decode(kept_ranks, checkpoint, compiled, family, tp):
    with lmkiln.load(compiled(family), tp=tp) as engine:
        check_cuts(engine, models.transformers_model(checkpoint(family)))


def test_layers_that_share_a_quantised_cache_read_it_as_it_was_stored(checkpoint, tmp_path):
    source = checkpoint("gemma4_small")
    expected = logits_of(quantise_cache(graph := graph_of(source), 4))
    with lmkiln.load(lmkiln.compile(source, tmp_path, **EXACT | {"kv_bits": 4}), kv_bits=4) as engine:
        assert {name.split(".")[1] for name in engine._model.executor.plan.caches} == {"0", "1"}
        errors = row_errors(torch.from_numpy(engine.logits(TOKENS, prefill=60)), expected)
    assert errors.median() < 0.1 * row_errors(logits_of(graph), expected).median()


@pytest.mark.parametrize("family", ["gemma4_mixture", "gemma4_small"])
def test_a_nested_decoder_in_googles_spelling_is_compared_layer_by_layer(tmp_path, monkeypatch, family):
    monkeypatch.delenv(SWITCH)
    text = models.text_config(**models.GEMMA4[family]).to_dict()
    config = transformers.AutoConfig.for_model("gemma4", text_config=text)
    models.save_randomised(model := transformers.AutoModelForImageTextToText.from_config(config).eval(), tmp_path)
    del text["per_layer_config"]
    models.edit_json(tmp_path / "config.json", text_config=text | models.GEMMA4[family])
    unread = ["vision_tower.std_bias", "embed_audio.embedding_projection.weight"]
    unread += ["language_model.layers.3.self_attn.k_proj.weight"] * (family == "gemma4_small")
    models.edit_weights(tmp_path, lambda weights: weights.update({f"model.{name}": torch.ones(2) for name in unread}))
    graph = graph_of(tmp_path)
    assert models.worst_row_error(logits_of(graph), models.transformers_logits(model, TOKENS)) < 1e-5
    assert max(len([*linears_of(block)]) for block in split_into_blocks(graph)) <= 4  # or it would hold many layers
    assert compared(tmp_path) == (DECODER,)


@pytest.mark.parametrize(
    ("family", "options", "most"),
    [
        ("gemma4_small", {"quant_head": True}, 0.4),
        ("gemma4_dense", {"quant": "smoothquant"}, 0.05),
        ("gemma4_mixture", None, 0),
    ],
)
def test_quantised_here_and_exported(checkpoint, weights_alone, tmp_path, family, options, most):  # noqa: F811
    artifact = weights_alone(checkpoint(family), **QUICK_AWQ | {"calib_samples": 2} | options if options else {})
    assert (
        row_errors(logits_of(stored_graph(Artifact(artifact))), logits_of(graph_of(checkpoint(family)))).median()
        <= most + 1e-5
    )
    export = lmkiln.export(artifact, tmp_path / "export")
    exports.assert_comes_back(artifact, export, inexact="route_norm.weight")
    exports.assert_transformers_agrees(artifact, export, 0.05 if family == "gemma4_dense" else 1e-5)


def test_experts_quantised_here_or_one_by_one_in_the_checkpoint(weights_alone, tmp_path):  # noqa: F811
    """Every expert is chosen, so that no near-tie can flip."""
    expected = logits_of(graph_of(source := models.make_model(tmp_path / "model", "gemma4_mixture", num_experts=2)))
    artifact = weights_alone(source, **QUICK_AWQ | {"quant": "smoothquant", "calib_samples": 2})
    assert row_errors(logits_of(stored_graph(Artifact(artifact))), expected).median() < 0.05
    with pytest.raises(lmkiln.UsageError, match="only with their experts in float"):
        lmkiln.export(artifact, tmp_path / "export")

    def unfuse(weights):
        for name in [name for name in weights if ".experts." in name]:
            stem, _, fused = name.rpartition(".")
            for index, rows in enumerate(weights.pop(name)):
                parts = ("down",) if fused == "down_proj" else ("gate", "up")
                for part, weight in zip(parts, rows.chunk(len(parts)), strict=True):
                    stored, _ = checkpoints.SCHEMES["w8a8"][0](weight, None, None)
                    weights |= {f"{stem}.{index}.{part}_proj.{key}": x for key, x in stored.items()}

    models.edit_weights(source, unfuse)
    models.edit_json(source / "config.json", quantization_config=checkpoints.SCHEMES["w8a8"][1])
    assert row_errors(logits_of(graph_of(source)), expected).median() < 0.05


def test_activations_that_overflow_float16_are_refused(tmp_path):
    source = models.make_model(tmp_path / "model", "gemma4_mixture")
    models.edit_weights(source, lambda weights: weights["model.layers.0.layer_scalar"].fill_(1e5))
    with pytest.raises(lmkiln.UsageError, match=r"layers\.0\.scaled overflows float16"):
        lmkiln.compile(source, tmp_path / "out", **EXACT | {"dtype": "float16"})


@pytest.mark.parametrize("target", [name for name, can in TARGETS.items() if VALUE_NORMS not in can.features])
def test_other_targets_refuse_before_the_weights_are_fetched(checkpoint, tmp_path, monkeypatch, target):
    monkeypatch.setattr(ModelFolder, "fetch_weights", lambda self: pytest.fail("it fetched them"))
    with pytest.raises(lmkiln.UsageError, match=f"{target} target does not run {VALUE_NORMS}, .* --target .*onnx"):
        lmkiln.compile(checkpoint("gemma4_small"), tmp_path / "out", target=target)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_bidirectional_attention": "all"}, 'use_bidirectional_attention to "all", which'),
        ({"rope_parameters": {"full_attention": {"rope_type": "partial", "partial_rotary_factor": 0.5}}}, "rope_type"),
        ({"num_kv_shared_layers": 3}, "leaves a type of layer with no cache to share"),
        ({"vocab_size_per_layer_input": 300}, "must be an integer from 301 up"),
        ({"per_layer_config": {"1": {"sliding_window": 8}}}, "sets per_layer_config to"),
        ({"per_layer_config": {"1": {"head_dim": 64}}}, "different heads to layers of one type"),
    ],
)
def test_a_config_is_refused(checkpoint, change, message):
    with pytest.raises(lmkiln.UsageError, match=message):
        parse_config(json.loads((checkpoint("gemma4_small") / "config.json").read_text()) | change)
