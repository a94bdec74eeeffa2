import itertools
from types import SimpleNamespace

import pytest

import lmkiln
from benchmarks import calibration
from benchmarks.models import Model
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.bench import step_bytes, time_prefill
from lmkiln.runtime.loader import load_model
from tests.support import models


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_reads_the_cache_and_every_weight_but_a_lookup_table(tmp_path, tied):
    source = models.make_model(tmp_path / "model", "llama", tie_word_embeddings=tied)
    output = lmkiln.compile(source, tmp_path / "out", target="onnx", dtype="float32", kv_bits=16)
    executor, original = load_model(output).executor, models.transformers_model(source)
    config, table = original.config, original.get_input_embeddings().weight
    weights = 4 * (Artifact(output).manifest.dimensions.parameters - (0 if tied else table.numel()))
    token = 4 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert step_bytes(executor, 100) == weights + 100 * token


def test_every_timed_prompt_is_new_and_is_prefilled_whole(onnx_artifact, monkeypatch):
    model, prompts = load_model(onnx_artifact), []
    forward = model.executor.forward
    monkeypatch.setattr(
        model.executor, "forward", lambda batch: prompts.append(batch.seqs[0].token_ids) or forward(batch)
    )
    time_prefill(model, 100)
    assert [len(prompt) for prompt in prompts] == [100] * 6
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 6


def test_the_calibration_benchmark_times_the_last_two_blocks(monkeypatch):
    """Its clock here counts the progress reports, so the result is the number of blocks between its two marks."""
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    model = Model("llama", layers=1, hidden=128, intermediate=128, heads=1, kv_heads=1, vocabulary=300)
    assert calibration.second_layer(model, calibration.SCHEMES["awq"], [models.some_tokens(64)] * 2) == 2
