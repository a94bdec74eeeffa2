"""Exports, as transformers reads them and as they come back through a compile."""

import json
import tarfile

import pytest
import torch
import transformers
from typer.testing import CliRunner

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.cli.main import app
from lmkiln.compiler.frontend.models import decoder
from lmkiln.compiler.ir.evaluator import evaluate_logits
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.exporting import files
from lmkiln.exporting.weights import weights_of
from lmkiln.passes.quantise.weight_only import weight_only
from lmkiln.pipeline.plans import PlanBuilder
from tests.conftest import QUICK_AWQ
from tests.support import ROOT, checkpoints, models
from tests.support.frontend import CPU, graph_of

TOKENS = models.some_tokens(40)
FUSED = ("granitemoe", "gpt_oss")


@pytest.fixture
def weights_alone(monkeypatch, tmp_path):
    """Compiles with no plans or measurements, which an export does not read."""
    for stage in ("record_probes", "build_plans"):
        monkeypatch.setattr(PlanBuilder, stage, lambda self, progress: None)
    for stage in ("measure", "measure_perplexity"):
        monkeypatch.setattr(f"lmkiln.pipeline.weights.WeightBuilder.{stage}", lambda self, progress: None)
    return lambda model, **options: lmkiln.compile(model, tmp_path / "artifact", target="onnx", kv_bits=16, **options)


def tensors_of(graph):
    return {(name, part): x.load() for name, weight in weights_of(graph).items() for part, x in weight.parts.items()}


def assert_comes_back(artifact, export, inexact=()):
    ours, back = tensors_of(stored_graph(Artifact(artifact))), tensors_of(graph_of(export))
    assert ours.keys() == back.keys()
    differing = [key for key, x in ours.items() if x.dtype != back[key].dtype or not torch.equal(x, back[key])]
    assert [name for name, _ in differing if not name.endswith(inexact)] == []


def assert_transformers_agrees(artifact, export, tolerance=1e-5):
    """On the weights alone: the library rounds activations in its own way."""
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    models.transformers_logits(model, TOKENS[:1])  # which decompresses it
    for module in model.modules():
        module.quantization_enabled = False
    graph = weight_only(stored_graph(Artifact(artifact)))
    [logits] = evaluate_logits(graph, [TOKENS], CPU)
    assert models.worst_row_error(models.transformers_logits(model, TOKENS), logits) < tolerance


def decompress(export):
    """By the library, in place. transformers drops the zero points of experts, and fails."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationConfig

    settings = json.loads((export / "config.json").read_text())["quantization_config"]
    [scheme], tensors = QuantizationConfig(**settings).config_groups.values(), models.read_weights(export)
    for module in [name.removesuffix("weight_packed") for name in tensors if name.endswith("weight_packed")]:
        parts = {x.removeprefix(module): tensors.pop(x) for x in list(tensors) if x.startswith(f"{module}weight")}
        parts["weight_scale"] = parts["weight_scale"].float()
        tensors[f"{module}weight"] = PackedQuantizationCompressor.decompress(parts, scheme)["weight"]
    models.write_weights(export, tensors)
    models.edit_json(export / "config.json", quantization_config=None)


@pytest.mark.parametrize("family", [*models.ALL_FAMILIES, *models.MIXTURES])
def test_every_family(checkpoint, weights_alone, tmp_path, caplog, family):
    options = {} if family in FUSED else QUICK_AWQ | {"calib_samples": 1, "no_compensation": True}
    artifact = weights_alone(checkpoint(family), **options)
    for format in ("compressed-tensors", "awq")[: 1 + (family in ("phi3", "mixtral"))]:
        export = lmkiln.export(artifact, tmp_path / format, format=format)
        assert_comes_back(artifact, export, inexact=("_norm.weight",) * family.startswith("gemma"))
    if options and family in models.MIXTURES:
        assert "experts have zero points" in caplog.text
        decompress(tmp_path / "compressed-tensors")
    if not family.startswith("internlm"):  # which transformers lacks
        assert_transformers_agrees(artifact, tmp_path / "compressed-tensors")


@pytest.mark.parametrize(
    ("family", "options", "tolerance"),
    [
        ("qwen2", QUICK_AWQ | {"quant_head": True}, 1e-5),
        ("llama", QUICK_AWQ | {"quant": "smoothquant"}, 4e-2),  # the artifact rounds its activations
        ("qwen3_moe", {"quant": "fp8"}, 1e-5),
    ],
)
def test_the_other_quantisers(checkpoint, weights_alone, tmp_path, family, options, tolerance):
    artifact = weights_alone(checkpoint(family), **options)
    assert_comes_back(artifact, export := lmkiln.export(artifact, tmp_path / "export"))
    assert_transformers_agrees(artifact, export, tolerance)
    with pytest.raises(lmkiln.UsageError, match=r"awq layout cannot hold \S+, which is (in|a quantised head)"):
        lmkiln.export(artifact, tmp_path / "awq", format="awq")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["artifact", "export"]


def test_int8_experts_come_back_with_a_warning(checkpoint, weights_alone, tmp_path, caplog):
    artifact = weights_alone(checkpoint("mixtral"), **QUICK_AWQ | {"quant": "smoothquant"})
    assert_comes_back(artifact, lmkiln.export(artifact, tmp_path / "export"))
    assert "experts have W8A8's int8 codes" in caplog.text


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: checkpoints.make_quantised(folder, "gptq", floats=["0.self_attn.k_proj", "1.mlp.down"]),
        lambda folder: checkpoints.make_quantised(folder, "gptq", "mixtral", num_hidden_layers=1),
        lambda folder: checkpoints.make_fp8(folder, "glm4", num_hidden_layers=1),
    ],
)
def test_imported_weights(weights_alone, tmp_path, make):
    artifact = weights_alone(make(tmp_path / "model"))
    assert_comes_back(artifact, export := lmkiln.export(artifact, tmp_path / "export"))
    # transformers decompresses experts in their scales' type, which would round them to float16.
    models.edit_weights(export, lambda x: x.update({name: x[name].float() for name in x if name.endswith("_scale")}))
    assert_transformers_agrees(artifact, export)


def test_the_awq_layout_is_the_one_that_was_imported(weights_alone, tmp_path):
    source = checkpoints.make_quantised(tmp_path / "model", "awq", "glm4", floats=["1.mlp.down"])
    export = lmkiln.export(weights_alone(source), tmp_path / "export", format="awq")
    torch.testing.assert_close(models.read_weights(export), models.read_weights(source), rtol=0, atol=0)
    settings = json.loads((export / "config.json").read_text())["quantization_config"]
    assert settings["modules_to_not_convert"] == ["model.layers.1.mlp.down_proj"]


def test_the_command_writes_shards_and_all_that_a_chat_needs(model, weights_alone, tmp_path, monkeypatch):
    templates = [{"name": "default", "template": models.TEMPLATE}, {"name": "tool_use", "template": "窑"}]
    models.edit_json(model / "tokenizer_config.json", chat_template=templates)
    models.edit_json(model / "generation_config.json", do_sample=True, top_k=7, eos_token_id=[3, 257])
    artifact, export = weights_alone(model, hf_overrides={"rms_norm_eps": 0.01}), tmp_path / "export"
    text = (artifact / "text.json").read_text()
    monkeypatch.setattr(files, "SHARD_BYTES", 500_000)
    assert CliRunner().invoke(app, ["export", str(artifact), "-o", str(export)]).exit_code == 0
    assert len(list(export.glob("model-*-of-*.safetensors"))) > 2
    assert_transformers_agrees(artifact, export)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export)
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False) == "<|start|>user\nHi<|end|>"
    )
    assert transformers.GenerationConfig.from_pretrained(export).top_k == 7
    for taken in (artifact, export):
        with pytest.raises(lmkiln.UsageError, match="exists already"):
            lmkiln.export(artifact, taken)
    assert json.loads((weights_alone(export) / "text.json").read_text()) == json.loads(text)


@pytest.mark.parametrize(
    ("make", "options", "format", "expected"),
    [
        (lambda folder: checkpoints.make_quantised(folder, "gptq_act_order"), {}, "awq", "layers.0.qkv .* act-order"),
        (
            lambda folder: models.make_model(folder, "granitemoe"),
            {"quant": "fp8"},
            "compressed-tensors",
            "input_linear",
        ),
        (lambda folder: models.make_model(folder, "llama"), {}, "awq", "these are in float"),
        (lambda folder: models.make_model(folder, "llama"), {}, "gguf", "no --format 'gguf'"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(weights_alone, tmp_path, make, options, format, expected):
    with pytest.raises(lmkiln.UsageError, match=expected):
        lmkiln.export(weights_alone(make(tmp_path / "model"), **options), tmp_path / "export", format=format)
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize(
    ("change", "expected"),
    [(torch.exp, "does not keep model.layers.0.input_layernorm.weight"), (lambda x: x.flip(-1), "differ in embedding")],
)
def test_a_frontend_that_cannot_be_undone_is_refused(
    checkpoint, weights_alone, tmp_path, monkeypatch, change, expected
):
    stored_weight = decoder.DecoderBuilder.stored_weight

    def changed(self, name, *shape):
        stored = stored_weight(self, name, *shape)
        return stored.then(change, shape, stored.dtype) if (name == "embedding") != (change is torch.exp) else stored

    monkeypatch.setattr(decoder.DecoderBuilder, "stored_weight", changed)
    with pytest.raises(lmkiln.UsageError, match=expected):
        lmkiln.export(weights_alone(checkpoint()), tmp_path / "export")


def test_the_first_releases_artifacts_need_their_config(tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "format_v1" / "artifacts.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for name, expected in {"awq": "--config-from", "internvl": "vision tower"}.items():
        with pytest.raises(lmkiln.UsageError, match=expected):
            lmkiln.export(tmp_path / name, tmp_path / "export")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = models.text_config("qwen3", **models.FAMILIES["qwen3"] | sizes | {"head_dim": 32})
    config.save_pretrained(tmp_path / "config")
    export = lmkiln.export(tmp_path / "awq", tmp_path / "export", config_from=tmp_path / "config")
    assert_transformers_agrees(tmp_path / "awq", export)
    models.edit_json(tmp_path / "config" / "config.json", rope_parameters={"rope_theta": 5e5})
    with pytest.raises(lmkiln.UsageError, match=r"would differ in layers\.0\.attention"):
        lmkiln.export(tmp_path / "awq", tmp_path / "wrong", config_from=tmp_path / "config")
