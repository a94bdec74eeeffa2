"""Windowed layers give back the pages that leave their window."""

import functools

import pytest

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.executors.standard import StandardExecutor
from lmkiln.runtime.sessions.base import Session
from tests.support import models
from tests.support.parity import TOLERANCE

CONTEXT = {"max_position_embeddings": 1024, "sliding_window": 70}


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def of(family):
        source = models.make_model(tmp_path_factory.mktemp("model"), family, **CONTEXT)
        artifact = lmkiln.compile(source, tmp_path_factory.mktemp("out"), target="onnx", tp=[1, 2], kv_bits=16)
        assert "state:windowed_kv" in Artifact(artifact).manifest.plans[0].requires
        return artifact, models.transformers_model(source)

    return of


def assert_greedy(completions, oracle):
    for done in completions:
        logits = models.transformers_logits(oracle, done.prompt_token_ids + done.token_ids)
        assert done.token_ids == logits[len(done.prompt_token_ids) - 1 : -1, :258].argmax(1).tolist()


def test_sequences_that_are_longer_than_the_whole_pool(compiled, monkeypatch):
    """Every layer of Mistral has a window. The memory would hold 1,280 tokens, and half of it is spare."""
    artifact, oracle = compiled("mistral")
    monkeypatch.setattr(Session, "free_bytes", lambda session: 40 * 32 * 1024 / 0.8 + 1)
    monkeypatch.setattr(StandardExecutor, "step_bytes", lambda executor, context: 0)
    with lmkiln.load(artifact, tp=1) as engine:
        assert (engine._model.executor.window_count, engine._model.executor.context) == (20, 1024)
        assert engine._model.executor.cache_tokens == 20 * 32
        tokens = models.some_tokens(900)
        expected = models.transformers_logits(oracle, tokens)
        assert models.worst_row_error(engine.logits(tokens, prefill=890), expected) < TOLERANCE["float32"]
        prompts = [tokens, *(models.some_tokens(length, seed=length) for length in (700, 31, 30, 29, 28, 27, 26, 5))]
        assert_greedy(engine.generate(prompts, max_tokens=40, ignore_eos=True), oracle)
        assert engine._loop.scheduler.preemptions > 0


@pytest.mark.parametrize("tp", [1, 2])
def test_a_second_turn_reuses_the_first_in_both_kinds_of_pool(kept_ranks, compiled, tp):
    artifact, oracle = compiled("gemma3_text")
    with lmkiln.load(artifact, tp=tp) as engine:
        first = engine.generate([models.some_tokens(250), models.some_tokens(60, 1)], max_tokens=12, ignore_eos=True)
        prompts = [done.prompt_token_ids + done.token_ids + [5, 6] for done in first]
        second = engine.generate(prompts, max_tokens=4, ignore_eos=True)
    assert [done.cached_tokens for done in second] == [256, 64]
    assert_greedy(first + second, oracle)
