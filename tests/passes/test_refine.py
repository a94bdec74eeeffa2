"""`--refine`. Its run under torchrun is in `test_calibration.py`."""

import shutil

import pytest
import torch

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.ir.evaluator import evaluate_logits, split_into_blocks
from lmkiln.compiler.ir.feeds import TokenFeed, token_feeds
from lmkiln.compiler.ir.graph import nodes_of
from lmkiln.compiler.ir.ops import Linear
from lmkiln.options import CompileOptions
from lmkiln.passes.quantise import refine
from lmkiln.passes.quantise.awq import Awq
from lmkiln.passes.quantise.journal import Journal
from lmkiln.passes.quantise.metrics import measure_quality
from lmkiln.passes.quantise.sensitivity import backward_pass, carries_one_activation, fisher_sample
from lmkiln.pipeline.stages import compile_model
from tests.passes.test_calibration import QUICK
from tests.passes.test_quantisers import ALONE, calibrated, inputs_from
from tests.support import checkpoints, models
from tests.support.artifacts import contents
from tests.support.graphs import CPU, graph_of, node_named, quietly


def test_the_random_vectors_have_the_fisher_information_as_their_covariance():
    logits = torch.tensor([2.0, 0.0, -1.0, 1.0])
    drawn, p = fisher_sample(logits.expand(50_000, -1).contiguous(), seed=0), logits.softmax(0)
    torch.testing.assert_close(drawn.T @ drawn / len(drawn), p.diag() - p.outer(p), atol=3e-3, rtol=0)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gpt_oss"])
def test_gradients_are_those_of_transformers(checkpoint, tmp_path, monkeypatch, family):
    monkeypatch.setattr("lmkiln.passes.quantise.sensitivity.SPILLED", torch.float32)
    tokens, model, outputs = models.some_tokens(50), models.transformers_model(checkpoint(family)), []
    projections = (module for name, module in model.named_modules() if name.endswith((".o_proj", ".out_proj")))
    next(projections).register_forward_hook(lambda _, __, y: outputs.append(y))
    logits = model(torch.tensor([tokens])).logits[0]
    [[expected]] = torch.autograd.grad(logits, outputs, fisher_sample(logits.detach(), seed=7))

    graph, found = graph_of(checkpoint(family)), []
    blocks = split_into_blocks(graph)
    first = [node for node, _ in nodes_of(graph, Linear)][1]
    with backward_pass({7: token_feeds([tokens])[0]}, CPU, tmp_path) as backward:
        backward.run_forward(blocks, 1, quietly)
        for block in blocks[:0:-1]:
            backward.retreat(block, [first], lambda tap, gradient: found.append(gradient))
    assert models.worst_row_error(*found, expected) < 1e-3
    assert not list(tmp_path.iterdir())


def test_rows_make_up_for_each_other_where_their_gradients_are_correlated():
    torch.manual_seed(0)
    quantiser, x, gradients = Awq.in_groups(32), torch.randn(500, 64), torch.randn(500, 8) @ torch.randn(8, 100)
    problem = quantiser.problem(torch.randn(100, 64), inputs_from(x), ALONE)
    alone, together = (
        (gradients @ (quantiser.op.format.dequantise(*parts) - problem.weight) @ x.T).square().sum()
        for parts in (quantiser.round(problem), refine.round_two_sided(quantiser, problem, gradients.T @ gradients))
    )
    assert together < 0.3 * alone


@pytest.mark.parametrize("family", ["llama", "qwen2_moe"])
def test_it_lowers_the_kl_on_other_text(checkpoint, tmp_path, family):
    """A few tokens that change their experts make much of a mixture's KL, so it takes thousands to show."""
    graph, quantiser = graph_of(checkpoint(family)), Awq.in_groups(32, kept=frozenset({"layers.1.o"}))
    samples, others = ([models.some_tokens(290 + i, first + i) for i in range(12)] for first in (20, 0))
    before, reports = calibrated(graph, quantiser, tmp_path, samples)
    refine.refine(graph, quantiser, samples, journal := Journal(tmp_path / "journal", "test"), ALONE, quietly, False)
    after, new_reports = refine.refined(before.clone(), reports, journal)
    old, new = measure_quality(graph, [before, after], others, CPU, quietly)
    assert new.kl < 0.95 * old.kl
    for first, second in zip(reports, new_reports, strict=True):  # each linear's own output gets somewhat worse
        assert 0.9 < second.error / first.error < 2.5, first.name
        assert (first.error != second.error, first.peak) == (True, second.peak)


def test_a_stopped_refinement_resumes_and_gives_the_same_bytes(checkpoint, tmp_path, monkeypatch):
    options, output = {"quant": "awq", "refine": True, "quant_head": True, **QUICK}, tmp_path / "resumed"

    def interrupt(label, share):
        if len(list(tmp_path.glob(".*calibration/refined/*.safetensors"))) == 3:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), torch.no_grad():
        compile_model(str(checkpoint()), output, CompileOptions.of(**options), interrupt)
    rounded, original = [], refine.round_two_sided
    monkeypatch.setattr(refine, "round_two_sided", lambda *given: rounded.append(0) or original(*given))
    lmkiln.compile(checkpoint(), output, **options)
    assert len(rounded) == 2  # the first layer's qkv and o
    with torch.inference_mode():
        assert contents(output) == contents(lmkiln.compile(checkpoint(), tmp_path / "straight", **options))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "straight"]
    assert "by AWQ and GPTQ, refined, on" in Artifact(output).manifest.describe_weights()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"quant": "smoothquant"}, "no effect without --quant awq"),
        ({"quant": "awq", "no_compensation": True}, "Leave out --no-compensation"),
        ({"quant": "awq", "random_weights": True}, "Leave out --refine"),
        ({"quant": "awq"}, "needs the float model"),
    ],
)
def test_what_it_cannot_do_is_refused(tmp_path, options, expected):
    model = checkpoints.make_quantised(tmp_path / "model", "gptq_act_order") if len(options) == 1 else "unread"
    with pytest.raises(lmkiln.UsageError, match=expected):
        lmkiln.compile(model, tmp_path / "out", refine=True, target="onnx", **options)


def test_a_cache_that_two_layers_share_is_noticed(checkpoint):
    graph = graph_of(checkpoint())
    assert carries_one_activation(split_into_blocks(graph))
    node_named(graph, "layers.1.attention").replace_input_with(1, node_named(graph, "layers.0.attention").inputs[1])
    assert not carries_one_activation(split_into_blocks(graph))


def test_half_of_a_rewritten_sample_is_the_models_own_prediction(checkpoint, tmp_path):
    """This model is all but certain of each next token."""
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    models.edit_weights(folder, lambda weights: weights["lm_head.weight"].mul_(1e4))
    graph, samples = graph_of(folder), [models.some_tokens(200), models.some_tokens(77, seed=1)]
    [(key, feed)] = refine._rewritten(graph, {0: TokenFeed(samples)}, CPU).items()
    assert key != 0
    for old, new, logits in zip(samples, feed.sequences, evaluate_logits(graph, samples, CPU), strict=True):
        changed = [at for at in range(len(old)) if new[at] != old[at]]
        assert 0.35 < len(changed) / len(new) < 0.65
        assert [new[at] for at in changed] == [logits[at - 1].argmax() for at in changed]
