"""`lmkiln verify`, and its short form within `compile`."""

import json
import logging
import math
import sys

import pytest
import torch
import torch.nn.functional as F

import lmkiln
from lmkiln.compiler.ir.ops.basic import GLU
from lmkiln.runtime.executors.standard import StandardExecutor
from lmkiln.runtime.sessions.onnx import OnnxSession
from lmkiln.verify import hf_reference
from tests.conftest import QUICK_AWQ
from tests.interface.test_cli import lmkiln_cli  # noqa: F401 - a fixture
from tests.support import checkpoints, models

TEXT = "A kiln is an oven for clay. It is fired slowly, so that the pots do not crack, and then left to cool."


@pytest.fixture
def verify(lmkiln_cli, tmp_path):  # noqa: F811
    """Returns the exit status, the checks by name and status, and the last line of stderr."""
    (tmp_path / "text.txt").write_text(TEXT)

    def call(artifact, *flags, against=None):
        comparing = ["--against", against, "--text", tmp_path / "text.txt"] if against else []
        status, out, err = lmkiln_cli("verify", artifact, "--json", *comparing, *flags)
        report = json.loads(out or '{"passed": false, "checks": []}')
        assert report["passed"] == (status == 0)
        assert err.count("error: ") == (status != 0)
        checks = {}
        for check in report["checks"]:
            checks.setdefault((check["name"], check["status"]), []).append(check)
        return status, checks, err.strip().rpartition("\n")[2]

    return call


@pytest.fixture
def compile_checked(monkeypatch, caplog, tmp_path):
    """Returns what the compile logged."""
    monkeypatch.delenv(hf_reference.SWITCH)
    caplog.set_level(logging.INFO, "lmkiln")
    return lambda model: lmkiln.compile(model, tmp_path / "out", target="onnx", kv_bits=16, force=True) and caplog.text


def test_a_sound_artifact_passes_everything(verify, lmkiln_cli, onnx_artifact, checkpoint):  # noqa: F811
    status, checks, _ = verify(onnx_artifact, against=checkpoint())
    counts = {"files": 1, "probes": 3, "tokens": 2, "prefill": 1, "decode": 1, "layers": 1}
    assert (status, {key: len(found) for key, found in checks.items()}) == (
        0,
        {(k, "passed"): n for k, n in counts.items()},
    )
    assert checks["decode", "passed"][0]["figures"]["kl"] < 1e-6
    status, out, _ = lmkiln_cli("verify", onnx_artifact, "--kv-bits", 8)
    assert (status, out.splitlines()[1].split()) == (0, ["passed", "probes", "onnx-tp1-float32-kv8"])


def test_the_figures_are_right_and_each_limit_can_be_tightened(verify, checkpoint, tmp_path):
    artifact = lmkiln.compile(checkpoint(), tmp_path / "out", target="onnx", dtype="float32", kv_bits=16, **QUICK_AWQ)
    status, checks, _ = verify(artifact, against=checkpoint())
    assert status == 0
    ids = models.byte_tokenizer().encode(TEXT).ids
    before, after = (
        models.transformers_logits(models.transformers_model(checkpoint(), stored), ids)[-33:-1].log_softmax(-1)
        for stored in (None, artifact)
    )
    assert checks["decode", "passed"][0]["figures"] == pytest.approx(
        {
            "tokens": 32,
            "kl": float((before.exp() * (before - after)).sum(-1).mean()),
            "top1_agreement": float((before.argmax(-1) == after.argmax(-1)).float().mean()),
            "perplexity": math.exp(F.nll_loss(after, torch.tensor(ids[-32:]))),
            "reference_perplexity": math.exp(F.nll_loss(before, torch.tensor(ids[-32:]))),
        },
        rel=1e-3,
    )
    status, checks, _ = verify(
        artifact, "--max-kl", 1e-5, "--min-top1", 1, "--max-perplexity-ratio", 0.5, against=checkpoint()
    )
    assert status == 1
    assert checks["prefill", "failed"][0]["detail"].endswith(
        "--max-kl 1e-05 and --min-top1 1 and --max-perplexity-ratio 0.5"
    )


@pytest.mark.parametrize(
    ("weight", "place"),
    [
        ("model.embed_tokens.weight", "the embedding"),
        ("model.layers.1.self_attn.q_proj.bias", "layers.1"),
        ("model.norm.weight", "the head"),
    ],
)
def test_the_first_layer_that_diverges_is_named(verify, onnx_artifact, model, weight, place):
    models.edit_weights(model, lambda weights: weights[weight].mul_(-1))
    status, _, error = verify(onnx_artifact, "--kv-bits", 16, against=model)
    assert status == 1
    assert f"{place} is the first to diverge" in error


def test_another_chat_template_fails(verify, onnx_artifact, model):
    models.edit_json(model / "tokenizer_config.json", chat_template=models.TEMPLATE.replace("\n", " "))
    status, checks, error = verify(onnx_artifact, "--kv-bits", 16, against=model)
    assert (status, len(checks["tokens", "passed"])) == (1, 1)
    assert "chat: the ids from position 5 on" in error


def test_a_flipped_bit_in_a_file_that_no_load_reads_fails(verify, artifact):
    content = bytearray((artifact / "graph.onnx").read_bytes())
    content[100] ^= 1
    (artifact / "graph.onnx").write_bytes(content)
    status, checks, error = verify(artifact)
    assert (status, [*checks], "graph.onnx" in error) == (1, [("files", "failed")], True)


def test_a_plan_that_gives_wrong_logits_fails(verify, onnx_artifact, monkeypatch):
    forward = StandardExecutor.forward
    monkeypatch.setattr(StandardExecutor, "forward", lambda *given: forward(*given) * 1.5)
    status, checks, _ = verify(onnx_artifact, "--kv-bits", 16)
    assert (status, [*checks]) == (1, [("files", "passed"), ("probes", "failed")])


def test_where_no_plan_runs_the_stored_graph_is_compared(verify, onnx_artifact, checkpoint, monkeypatch):
    monkeypatch.setattr(OnnxSession, "unsupported_reason", staticmethod(lambda entry: "it is for another machine"))
    status, checks, _ = verify(onnx_artifact, against=checkpoint())
    assert (status, len(checks["probes", "skipped"]), ("decode", "skipped") in checks) == (0, 3, True)
    assert checks["prefill", "passed"][0]["detail"].startswith("the stored graph: KL 0.0000")
    assert verify(onnx_artifact, "--target", "onnx")[0] == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--max-kl", 1], "without --against"),
        (["--against", ".", "--max-kl", "nan"], "A limit"),
        (["--tp", 7], "no plan"),
    ],
)
def test_a_mistake_exits_2(verify, onnx_artifact, flags, expected):
    status, _, error = verify(onnx_artifact, *flags)
    assert (status, expected in error) == (2, True)


def test_a_model_that_cannot_be_the_reference_exits_2(verify, onnx_artifact, tmp_path):
    others = {
        "was not made from": models.make_model(tmp_path / "deeper", "llama", num_hidden_layers=3),
        "does not run gptq": checkpoints.make_quantised(tmp_path / "gptq", "gptq"),
    }
    for expected, other in others.items():
        status, _, error = verify(onnx_artifact, against=other)
        assert (status, expected in error) == (2, True)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mistral"])
def test_compile_checks_the_model_and_its_tokens(compile_checked, checkpoint, family):
    logged = compile_checked(checkpoint(family))
    assert "Every layer agrees with transformers" in logged
    assert "WARNING" not in logged
    assert "Not comparing" not in logged


def test_compile_refuses_a_model_that_it_misreads(compile_checked, checkpoint, monkeypatch, tmp_path):
    monkeypatch.setattr(GLU, "reference", lambda self, x: (F.gelu(x.chunk(2, 1)[0]) * x.chunk(2, 1)[1],))
    with pytest.raises(lmkiln.CheckError, match=r"first in layers\.0"):
        compile_checked(checkpoint())
    assert not (tmp_path / "out").exists()


def test_compile_says_why_it_did_not_compare(compile_checked, checkpoint, monkeypatch):
    assert "no language model of the type internlm2" in compile_checked(checkpoint("internlm2"))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "transformers is not installed" in compile_checked(checkpoint())
    monkeypatch.setattr(hf_reference, "free_memory", lambda: 9)
    assert "GB of free memory" in compile_checked(checkpoint())


def test_compile_compares_a_compressed_checkpoint_unless_it_rounds_activations(compile_checked, checkpoint, tmp_path):
    from tests.compiler.frontend.test_compressed_tensors import A8, W4, W8, compressed

    groups = {"Every layer agrees": {"weights": W4}, "a way of its own": {"weights": W8, "input_activations": A8}}
    for expected, group in groups.items():
        folder = compressed(checkpoint(), tmp_path / expected, {"group_0": group | {"targets": ["Linear"]}})
        assert expected in compile_checked(folder)
