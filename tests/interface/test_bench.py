import itertools
from types import SimpleNamespace

import pytest

import lmkiln
from benchmarks import calibration
from benchmarks.models import Model
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime import bench
from lmkiln.runtime.bench import step_bytes, time_prefill, time_traffic
from lmkiln.runtime.loader import load_model
from lmkiln.runtime.traffic import mixed_requests
from tests.support import models


@pytest.mark.parametrize("tied", [False, True])
def test_a_step_reads_the_cache_and_every_weight_but_a_lookup_table(tmp_path, tied):
    source = models.make_model(tmp_path / "model", "llama", tie_word_embeddings=tied)
    output = lmkiln.compile(source, tmp_path / "out", target="onnx", dtype="float32", kv_bits=16)
    executor, original = load_model(output).executor, models.transformers_model(source)
    config, table = original.config, original.get_input_embeddings().weight
    weights = 4 * (Artifact(output).manifest.dimensions.parameters - (0 if tied else table.numel()))
    token = 4 * 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    assert step_bytes(executor, 4, 25) == weights + 100 * token


def test_every_timed_prompt_is_new_and_is_prefilled_whole(onnx_artifact, monkeypatch):
    model, prompts = load_model(onnx_artifact), []
    forward = model.executor.forward
    monkeypatch.setattr(
        model.executor, "forward", lambda batch: prompts.append(batch.seqs[0].token_ids) or forward(batch)
    )
    time_prefill(model, 100)
    assert [len(prompt) for prompt in prompts] == [100] * 6
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 6


def test_the_mixed_traffic_is_the_one_that_published_figures_were_taken_with():
    totals = [(len(requests), *map(sum, zip(*requests, strict=True))) for requests in map(mixed_requests, (8, 32))]
    assert totals == [(64, 76456, 18680), (224, 286045, 60271)]


def test_traffic_shrinks_to_the_context_and_counts_each_wait(onnx_artifact, monkeypatch):
    """Its clock here counts steps. One client waits a step for each token, since every prompt fits in one."""
    model, steps = load_model(onnx_artifact), []
    forward = model.executor.forward
    monkeypatch.setattr(model.executor, "forward", lambda batch: steps.append(batch.seqs) or forward(batch))
    monkeypatch.setattr(bench, "time", SimpleNamespace(perf_counter=steps.__len__))
    alone = time_traffic(model, 1, context=64)
    assert (alone.tokens_per_s, alone.first_token_ms.p99, alone.gap_ms.p50) == (1, 1e3, 1e3)
    assert len(steps) == sum(request.scaled(alone.scale).answer for request in mixed_requests(1))
    assert 56 < max(seq.start + len(seq.token_ids) for (seq,) in steps) < 64
    steps.clear()
    assert 1 < time_traffic(model, 3, context=64).tokens_per_s <= max(map(len, steps)) == 3


@pytest.mark.parametrize(("refined", "blocks"), [(False, 2), (True, 6)])
def test_the_calibration_benchmark_times_two_blocks_in_each_pass(monkeypatch, refined, blocks):
    """Its clock here counts the progress reports, so the result is the number of blocks between its marks."""
    monkeypatch.setattr(calibration, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    model = Model("llama", layers=1, hidden=128, intermediate=128, heads=1, kv_heads=1, vocabulary=300)
    assert calibration.one_layer(model, calibration.SCHEMES["awq"], [models.some_tokens(64)] * 2, refined) == blocks
