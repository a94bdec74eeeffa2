"""Recurrent layers, Gemma 4 and windowed pools on our kernels, against transformers."""

import copy

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import DTYPES, STATE_SLOTS
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.executors.cuda_graphs import GraphedExecutor
from lmkiln.runtime.sessions.base import Session
from tests.support import checkpoints, models
from tests.support.devices import EMULATED_AMPERE, EMULATED_HOPPER, GPU, OLDER
from tests.support.parity import logits_at_awkward_cuts
from tests.support.tensorrt import walker

FAMILIES = [*models.HYBRIDS, *models.GEMMA4]
DENSE = "qwen3_5_text"
GREEDY = {"max_tokens": 40, "ignore_eos": True}


def without_ties(family):
    """Settings under which every expert is chosen, so that no near-tie can flip."""
    return {"num_experts": 2} if "num_experts" in models.SETTINGS[family] else {}


def assert_as_close_as_transformers(logits, oracle, tokens, dtype):
    """A recurrent head's norm magnifies rounding, so the yardstick is how far transformers strays in the same type."""
    expected = models.transformers_logits(oracle, tokens)
    theirs = row_errors(models.transformers_logits(copy.deepcopy(oracle).to(DTYPES[dtype]), tokens).float(), expected)
    for each in logits:
        ours = row_errors(torch.as_tensor(each).float(), expected)
        assert ours.median() < 1.25 * theirs.median()
        assert ours.max() < 2 * theirs.max()


def check(source, output, dtype, degrees, **options):
    lmkiln.compile(source, output, tp=degrees, dtype=dtype, kv_bits=16, **options)
    tokens, oracle = models.some_tokens(170), models.transformers_model(source)
    for tp in degrees:
        with lmkiln.load(output, tp=tp) as engine:
            logits = engine.logits(tokens, prefill=166), logits_at_awkward_cuts(engine, tokens)
        assert_as_close_as_transformers(logits, oracle, tokens, dtype)


@pytest.mark.parametrize(
    ("card", "family", "dtype", "degrees"),
    [
        *(GPU.param(family, "float16", (1, 2)) for family in FAMILIES),
        *(GPU.param(family, "bfloat16", (1,)) for family in (DENSE, "gemma4_dense")),
        *(card.param(family, "float16", (1,)) for card in OLDER for family in (DENSE, "gemma4_small")),
        EMULATED_HOPPER.param(DENSE, "float16", (1,)),
        EMULATED_AMPERE.param("gemma4_small", "float16", (1,)),
    ],
)
def test_cuda(enter, tmp_path, card, family, dtype, degrees):
    source = models.make_model(tmp_path / "model", family, **without_ties(family))
    check(source, tmp_path / "out", dtype, degrees, target="cuda", arch=enter(card).name)


@pytest.mark.parametrize("card", [GPU.param()])
@pytest.mark.parametrize("family", ["qwen3_next", "gemma4_dense"])
def test_act_order_weights(enter, tmp_path, card, family):
    settings = {"floats": ["_ba", "_gate"], **without_ties(family)}
    source = checkpoints.make_quantised(tmp_path / "model", "gptq_act_order", family, **settings)
    check(source, tmp_path / "out", "float16", (1,), target="cuda", arch=enter(card).name)


@pytest.mark.parametrize(("card", "family"), [*map(GPU.param, FAMILIES), EMULATED_HOPPER.param(DENSE)])
def test_the_plugins_walked_node_by_node(rtx, tmp_path, monkeypatch, card, family):
    architecture, _ = card.enter(monkeypatch)
    walker.install(monkeypatch, rtx)
    source = models.make_model(tmp_path / "model", family, **without_ties(family))
    check(source, tmp_path / "out", "float16", (1,), target="tensorrt", arch=architecture.name)


@pytest.mark.usefixtures("kept_builder", "quick_cubins")
@pytest.mark.parametrize(("family", "ops"), [(DENSE, {"DeltaNet": 1}), ("gemma4_small", {"RotaryPagedAttention": 4})])
def test_tensorrt_builds_the_plugins(rtx_with_plugins, checkpoint, tmp_path, family, ops):
    artifact = Artifact(lmkiln.compile(checkpoint(family), tmp_path, target="tensorrt", arch="sm_86", kv_bits=16))
    [plan] = artifact.manifest.plans
    assert plan.ops.items() >= ops.items()
    assert artifact.read(plan.key.path("model.engine")).count(b'"input_types"') >= 2


@pytest.fixture
def compile_for(enter, card, tmp_path):
    options = {"target": "cuda", "arch": enter(card).name, "dtype": "float16", "kv_bits": 16}
    return lambda source: lmkiln.compile(source, tmp_path / "out", **options)


@pytest.mark.parametrize("card", [GPU.param()])
def test_the_state_does_not_drift_in_4000_tokens(checkpoint, compile_for):
    tokens = models.some_tokens(4000)
    with lmkiln.load(compile_for(checkpoint(DENSE))) as engine:
        logits = engine.logits(tokens, prefill=3800)
    assert_as_close_as_transformers([logits], models.transformers_model(checkpoint(DENSE)), tokens, "float16")


@pytest.mark.parametrize("card", [GPU.param()])
@pytest.mark.parametrize("family", [DENSE, "gemma4_small"])
def test_greedy_output_in_a_batch_with_prefix_reuse_and_after_preemption(compile_for, tmp_path, monkeypatch, family):
    """Each token is transformers' best, or ties with it."""
    artifact = compile_for(source := models.make_model(tmp_path / "model", family, max_position_embeddings=1024))
    stem, oracle = models.some_tokens(300), models.transformers_model(source)
    prompts = [stem[:length] + models.some_tokens(9, seed=length) for length in (300, 240, 110, 50)] + [stem[:256]]
    with lmkiln.load(artifact) as engine:
        done = [*engine.generate(prompts, **GREEDY), *engine.generate(prompts, **GREEDY)]
        assert [each.cached_tokens for each in done[5:]] == [256, 192, 64, 0, 192]
        plan, key = engine._model.executor.plan, engine._model.executor.key

    room = 10 * plan.page_bytes(key) + 5 * plan.state_bytes(key) + 6 * plan.page_bytes(key, windowed=True)
    monkeypatch.setattr(GraphedExecutor, "step_bytes", lambda executor, context: 0)
    monkeypatch.setattr(Session, "free_bytes", lambda session: room / 0.8 + 1)
    with lmkiln.load(artifact, session_len=384, enable_prefix_caching=False) as cramped:
        done += cramped.generate(prompts, **GREEDY | {"max_tokens": 70})
        assert cramped._loop.scheduler.preemptions > 0
    for each in done:
        logits = models.transformers_logits(oracle, each.prompt_token_ids + each.token_ids)
        logits = logits[len(each.prompt_token_ids) - 1 : -1, :258]
        assert (logits.max(1).values - logits[range(len(logits)), each.token_ids]).max() < 0.05 * logits.std()


@pytest.mark.parametrize("card", [GPU.param()])
def test_the_probes_refuse_a_state_that_is_read_from_the_slot_that_it_writes(checkpoint, compile_for, monkeypatch):
    artifact, tables = compile_for(checkpoint(DENSE)), GraphedExecutor.step_tables

    def from_the_written(*given):
        return {STATE_SLOTS: [(written, written) for _, written in tables(*given)[STATE_SLOTS]]}

    monkeypatch.setattr(GraphedExecutor, "step_tables", from_the_written)
    with pytest.raises(lmkiln.CheckError, match="failed its probes"):
        lmkiln.load(artifact)
