"""Models with Gated DeltaNet layers, compiled and run, against transformers."""

import functools

import pytest
import torch

import lmkiln
from lmkiln.artifacts.plans import NEW_ROWS, STATE_SLOTS
from lmkiln.artifacts.probes import row_errors
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.backends.targets import RECURRENCE, TARGETS
from lmkiln.compiler.frontend.checkpoint.hub import ModelFolder
from lmkiln.reports.footprint import footprints
from lmkiln.runtime.executors import runs
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.sessions.base import Session
from lmkiln.runtime.sessions.onnx import OnnxSession
from tests.support import checkpoints, models
from tests.support.parity import TOLERANCE, check_cuts, check_parity

DENSE = "qwen3_5_text"
EXACT = {"target": "onnx", "dtype": "float32", "kv_bits": 16}
GREEDY = {"max_tokens": 40, "ignore_eos": True}


@pytest.fixture(scope="module")
def compiled(checkpoint, tmp_path_factory):
    return functools.cache(
        lambda family: lmkiln.compile(checkpoint(family), tmp_path_factory.mktemp(family), tp=[1, 2], **EXACT)
    )


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return functools.cache(lambda family: models.transformers_model(checkpoint(family)))


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("family", [DENSE, "qwen3_5_moe_text", "qwen3_next"])
def test_prefill_at_awkward_cuts_and_decode(kept_ranks, compiled, oracle, family, tp):
    with lmkiln.load(compiled(family), tp=tp) as engine:
        check_cuts(engine, oracle(family))


@pytest.mark.parametrize("repeated", [False, True], ids=["random", "one token over and over"])
def test_the_state_does_not_drift_in_4000_tokens(compiled, oracle, repeated):
    """Equal keys are the worst case of a chunk's triangular system."""
    tokens = [7] * 600 if repeated else models.some_tokens(4000)
    with lmkiln.load(compiled(DENSE), tp=1) as engine:
        logits = engine.logits(tokens, prefill=len(tokens) - 200)
    assert models.worst_row_error(logits, models.transformers_logits(oracle(DENSE), tokens)) < TOLERANCE["float32"]


def test_a_chunk_that_is_cut_into_runs_goes_on_from_its_own_state_and_leaves_its_snapshot(compiled, oracle):
    tokens = models.some_tokens(90)
    expected = models.transformers_logits(oracle(DENSE), tokens)[40:]
    with lmkiln.load(compiled(DENSE), tp=1) as engine:
        executor = engine._model.executor
        executor.run_limit = runs.RunLimit(executor.costs, executor.costs.memory(1, 20, 90))
        executor.forward(Batch([SeqSlice(tokens[:40], 0, range(3), 0, state_slots=(0, 0))]))
        for _ in range(2):  # the second time is a rollback
            logits = executor.forward(Batch([SeqSlice(tokens[40:], 40, range(3), 50, state_slots=(0, 1))]))
            assert models.worst_row_error(logits, expected) < TOLERANCE["float32"]


def test_greedy_output_is_the_same_alone_in_a_batch_with_prefix_reuse_and_after_preemption(compiled, monkeypatch):
    stem = models.some_tokens(140)
    prompts = [stem[:length] + models.some_tokens(9, seed=length) for length in (140, 119, 70, 3)] + [stem[:128]]
    with lmkiln.load(compiled(DENSE), tp=1, enable_prefix_caching=False) as plain:
        expected = [plain.generate([prompt], **GREEDY)[0] for prompt in prompts]
    with lmkiln.load(compiled(DENSE), tp=1) as engine:
        for _ in range(2):
            assert (cached := engine.generate(prompts, **GREEDY)) == expected
        assert [done.cached_tokens for done in cached] == [128, 96, 64, 0, 96]
        plan, key = engine._model.executor.plan, engine._model.executor.key
        monkeypatch.setattr(type(engine._model.executor), "step_bytes", lambda executor, context: 0)

    monkeypatch.setattr(
        Session, "free_bytes", lambda _: (9 * plan.page_bytes(key) + 5 * plan.state_bytes(key)) / 0.8 + 1
    )
    for caching in (False, True):
        with lmkiln.load(compiled(DENSE), tp=1, enable_prefix_caching=caching, session_len=256) as cramped:
            executor = cramped._model.executor
            assert (executor.page_count, executor.state_count, executor.max_sequences) == (8, 4, 3)
            assert cramped.generate(prompts, **GREEDY) == expected
            assert cramped._loop.scheduler.preemptions > 0


@pytest.mark.parametrize("tp", [1, 2])
def test_a_second_turn_reuses_most_of_the_first(kept_ranks, compiled, oracle, tp):
    with lmkiln.load(compiled(DENSE), tp=tp) as engine:
        [first] = engine.generate([models.some_tokens(100)], **GREEDY)
        [second] = engine.generate([first.prompt_token_ids + first.token_ids + [5, 6]], max_tokens=5, ignore_eos=True)
    assert second.cached_tokens == 128
    logits = models.transformers_logits(oracle(DENSE), second.prompt_token_ids + second.token_ids)
    assert second.token_ids == logits[-6:-1, :258].argmax(1).tolist()


def not_carried_over(pool):
    def run(original, session, inputs, rows):
        outputs = original(session, inputs, rows)
        outputs[f"layers.0.{pool}{NEW_ROWS}"].zero_()
        return outputs

    return run


def from_the_slot_that_it_writes(original, session, inputs, rows):
    return original(session, inputs | {STATE_SLOTS: inputs[STATE_SLOTS][:, [1, 1]].contiguous()}, rows)


def left_by_another_sequence(original, session, inputs, rows):
    return original(session, inputs | {"positions": inputs["positions"] + 1}, rows)


@pytest.fixture(scope="module")
def all_recurrent(tmp_path_factory):
    """In float16, whose limits are the widest. With no attention, positions say only whether a sequence is new."""
    source = models.make_model(tmp_path_factory.mktemp("model"), DENSE, layer_types=["linear_attention"] * 2)
    return source, lmkiln.compile(source, tmp_path_factory.mktemp("out"), **EXACT | {"dtype": "float16"})


def test_float16_strays_no_further_than_it_does_in_transformers(all_recurrent):
    """A head that forgets at once gives a multiple of q·k, whose sign its norm then magnifies."""
    (source, artifact), tokens = all_recurrent, models.some_tokens(170)
    expected = models.transformers_logits(oracle := models.transformers_model(source), tokens)
    theirs = row_errors(models.transformers_logits(oracle.half(), tokens).float(), expected)
    with lmkiln.load(artifact) as engine:
        ours = row_errors(torch.from_numpy(engine.logits(tokens, prefill=150)), expected)
    assert ours.median() < 1.25 * theirs.median()
    assert ours.max() < 2 * theirs.max()


@pytest.mark.parametrize(
    "fault",
    [
        not_carried_over("conv_state"),
        not_carried_over("delta_state"),
        from_the_slot_that_it_writes,
        left_by_another_sequence,
    ],
)
def test_the_probes_refuse_a_state(all_recurrent, monkeypatch, fault):
    monkeypatch.setattr(OnnxSession, "run", functools.partialmethod(functools.partial(fault, OnnxSession.run)))
    with pytest.raises(lmkiln.CheckError, match="failed its probes"):
        lmkiln.load(all_recurrent[1])


def test_act_order_weights_with_a_quantised_cache(tmp_path):
    source = checkpoints.make_quantised(tmp_path / "model", "gptq_act_order", "qwen3_next", floats=["_ba", "_gate"])
    check_parity(source, tmp_path / "out", "none", "float32", (8,), target="onnx")


@pytest.mark.parametrize("target", [name for name, can in TARGETS.items() if RECURRENCE not in can.features])
def test_other_targets_refuse_before_the_weights_are_fetched(checkpoint, compiled, tmp_path, monkeypatch, target):
    for model in (compiled(DENSE), checkpoint(DENSE)):
        with pytest.raises(lmkiln.UsageError, match=f"{target} target does not run Gated DeltaNet .* --target .*onnx"):
            lmkiln.compile(model, tmp_path / "out", target=target)
        monkeypatch.setattr(ModelFolder, "fetch_weights", lambda self: pytest.fail("it fetched them"))


def test_inspect_and_the_metrics_count_the_state(compiled):
    from tests.support.server.running import serving

    [rank] = footprints(artifact := Artifact(compiled(DENSE)), artifact.manifest.plans[0])
    assert rank.state_bytes_per_sequence == 4 * (4 * 16 * 32 + 3 * 192)
    with serving(compiled(DENSE), "--tp", "1", "--max-batch-size", "2") as server:
        assert server.ask("/v1/completions", {"prompt": "Hi", "max_tokens": 2})[0] == 200
        server.wait_for("state_slots_used", 0)
        assert server.metric("state_slots") == 6


def test_a_plan_names_the_state_that_it_requires(compiled):
    assert {"state:recurrent", "input:state_slots"} < set(Artifact(compiled(DENSE)).manifest.plans[0].requires)
