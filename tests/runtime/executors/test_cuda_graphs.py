"""The executor of our kernels, on steps that the parity tests do not make."""

import pytest

import lmkiln
from lmkiln.runtime.executors.batch import Batch, SeqSlice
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
