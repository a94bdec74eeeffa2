"""The executor of our kernels, on steps that the parity tests do not make."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lmkiln
from lmkiln.artifacts.adapter_slots import tiles_of
from lmkiln.runtime.executors.batch import Batch, SeqSlice, StepShape
from lmkiln.runtime.executors.cuda_graphs import GraphShapes
from lmkiln.runtime.loader import load_model
from tests.support import models
from tests.support.devices import EMULATED_AMPERE, GPU
from tests.support.parity import TOLERANCE


@pytest.mark.parametrize(("card", "tp"), [GPU.param(1), GPU.param(2), EMULATED_AMPERE.param(1)])
def test_a_chunk_that_wants_no_logits_still_fills_every_layers_cache(enter, checkpoint, tmp_path, card, tp):
    lmkiln.compile(checkpoint(), tmp_path, target="cuda", arch=enter(card).name, dtype="float16", kv_bits=16, tp=tp)
    executor, tokens, pages = load_model(tmp_path).executor, models.some_tokens(75, seed=3), [1, 0]
    try:
        for start, end in ((0, 69), (69, 70)):  # a chunk of one token takes the decode kernel
            assert executor.forward(Batch([SeqSlice(tokens[start:end], start, pages, 0)])).shape == (
                0,
                models.VOCABULARY,
            )
        logits = executor.forward(Batch([SeqSlice(tokens[70:], 70, pages, 5)])).cpu()
    finally:
        executor.close()
    expected = models.transformers_logits(models.transformers_model(checkpoint()), tokens)[70:]
    assert models.worst_row_error(logits, expected) < TOLERANCE["float16"]


@pytest.mark.parametrize(("card", "tp"), [GPU.param(1), GPU.param(2), EMULATED_AMPERE.param(1)])
def test_sequences_keep_their_pages_as_they_join_move_and_leave(enter, checkpoint, tmp_path, card, tp):
    """Each step names only its new pages rightly, so the others must come from the device's table."""
    lmkiln.compile(checkpoint(), tmp_path, target="cuda", arch=enter(card).name, dtype="float16", kv_bits=16, tp=tp)
    reference = models.transformers_model(checkpoint())
    slots, pages = {"a": 5, "b": 0, "c": 5}, {"a": [3, 1], "b": [0, 4], "c": [2]}
    tokens = {name: models.some_tokens(70, seed=seed) for seed, name in enumerate(slots)}
    expected = {name: models.transformers_logits(reference, ids) for name, ids in tokens.items()}
    steps = [{"a": 63}, {"a": 1, "b": 30}, {"a": 1, "b": 35}, {"b": 1, "a": 1}, {"b": 1}, {"b": 1, "c": 9}, {"c": 1}]
    executor, ends, known = load_model(tmp_path).executor, dict.fromkeys(slots, 0), dict.fromkeys(slots, 0)
    try:
        for step in steps:
            seqs = []
            for name, count in step.items():
                start, ends[name] = ends[name], ends[name] + count
                held = [-1] * known[name] + pages[name][known[name] : -(-ends[name] // 64)]
                seqs.append(SeqSlice(tokens[name][start : ends[name]], start, held, 1, (), slots[name], known[name]))
                known[name] = len(held)
            for logits, name in zip(executor.forward(Batch(seqs)).cpu(), step, strict=True):
                assert models.worst_row_error(logits[None], expected[name][ends[name] - 1][None]) < TOLERANCE["float16"]
            executor.forward(Batch([SeqSlice([1], 0, [5])]))  # with no slot, as from another thread's `Engine.logits`
    finally:
        executor.close()


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.sampled_from([1, 7, 100, 256]), st.data())
def test_every_step_that_serving_makes_has_a_graph(max_sequences, data):
    sequences = data.draw(st.integers(1, max_sequences))
    tokens = data.draw(st.just(sequences) | st.integers(sequences, 2048))
    longest = data.draw(st.integers(-(-tokens // sequences), tokens - sequences + 1))
    verifies = tokens > sequences and longest <= 8 and tokens <= 256
    lengths = [1] * (sequences - 1) + [tokens - sequences + 1]
    tiles = len(tiles_of((data.draw(st.integers(-1, 2)) if index < 6 else 0, n) for index, n in enumerate(lengths)))
    step = StepShape(tokens, sequences, data.draw(st.integers(0, tokens if verifies else sequences)), tiles)
    shapes = GraphShapes(2048, max_sequences, padded_sequences=257, adapters=3)
    shape = shapes.holding(step, longest)
    assert shape in shapes.all
    assert all(padded >= size for padded, size in zip(shape, step, strict=True))
    kinds = shape.tokens == shape.sequences, shape.tokens < shape.sequences, shape.tiles == 1
    assert kinds == (tokens == sequences, verifies, tiles == 1), "the kernels would mistake its kind"
    assert shape.tokens == tokens or shape.sequences > sequences, "padding would write to a request's page"
    assert shape.tokens <= max(8, min(2 * tokens, tokens + 127))
