from concurrent.futures import ThreadPoolExecutor

import onnxruntime
import pytest
import torch
import transformers

import lmkiln
from lmkiln.runtime.executors.onnx import OnnxExecutor
from tests import models
from tests.devices import GPU

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def engine(onnx_artifact):
    with lmkiln.load(onnx_artifact) as engine:
        yield engine


def test_output_is_the_same_alone_in_a_batch_and_from_threads(engine):
    prompts = [models.some_tokens(length, seed=length) for length in (300, 1, 290, 40, 40)]
    settings = {"max_tokens": 12, "temperature": 0.9, "seed": 7}
    alone = [engine.generate([prompt], **settings)[0] for prompt in prompts]
    assert engine.generate(prompts, **settings) == alone
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: engine.generate([prompt], **settings)[0], prompts)) == alone
    assert engine.generate(prompts, **settings | {"seed": 8}) != alone


def test_streaming_gives_the_same_text(engine):
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert "".join(engine.stream(messages, max_tokens=30)) == engine.chat(messages, max_tokens=30).text != ""


def test_an_abandoned_stream_gives_its_pages_back(engine):
    pages, stream = engine._loop.scheduler.pages, engine.stream("Once", ignore_eos=True)
    next(stream)
    assert pages.free < pages.count
    stream.close()
    assert pages.free == pages.count


def test_ids_that_the_tokenizer_lacks_are_never_sampled(engine):
    [done] = engine.generate(["a"], max_tokens=200, temperature=100, ignore_eos=True, seed=0)
    assert max(done.token_ids) < 258
    assert engine.logits([1]).shape == (1, models.VOCABULARY)


def test_the_context_bounds_the_prompt_and_the_answer(engine):
    [done] = engine.generate([[1] * 317], max_tokens=50, ignore_eos=True)
    assert (len(done.token_ids), done.finish_reason) == (3, "length")
    with pytest.raises(lmkiln.UsageError, match="The prompt has 320 tokens, but the context holds 320"):
        engine.generate(["fine", [1] * 320])


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [("text", "list of prompts"), ([""], "empty"), ([[301]], "outside"), ([[-1]], "outside"), ([1, 2], "token ids")],
)
def test_bad_prompts(engine, prompts, expected):
    with pytest.raises(lmkiln.UsageError, match=expected):
        engine.generate(prompts)


def test_nan_logits_are_an_error_and_the_engine_goes_on(engine, monkeypatch):
    expected = engine.generate(["a"], max_tokens=3)
    with monkeypatch.context() as patch:
        patch.setattr(OnnxExecutor, "forward", lambda *arguments: torch.full((1, models.VOCABULARY), torch.nan))
        with pytest.raises(lmkiln.CheckError, match="NaN"):
            engine.generate(["a"])
    assert engine.generate(["a"], max_tokens=3) == expected


def test_a_closed_engine_says_so(onnx_artifact):
    with lmkiln.load(onnx_artifact) as engine:
        pass
    with pytest.raises(lmkiln.UsageError, match="closed"):
        engine.generate(["a"])


def test_onnxruntime_gpu_never_falls_back_to_the_cpu(onnx_artifact, monkeypatch):
    monkeypatch.setattr(
        onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
    )
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(lmkiln.UsageError, match="onnxruntime-gpu is installed, but torch sees no GPU"):
        lmkiln.load(onnx_artifact)


@pytest.mark.gpu
def test_onnxruntime_gpu_keeps_the_cache_on_the_device(engine):
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    assert all(pool.is_cuda for pool in engine._model.executor.pools.values())


def test_passing_over_a_plan_is_logged_and_having_none_is_explained(checkpoint, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    lmkiln.compile(checkpoint(), tmp_path, target=["cuda", "onnx"], arch="sm_86")
    lmkiln.load(tmp_path).close()
    assert "Using onnx-tp1-float32-kv16, because cuda-sm_86-tp1-float16-kv16 cannot run" in caplog.text
    with pytest.raises(lmkiln.UsageError, match="it needs an NVIDIA GPU"):
        lmkiln.load(tmp_path, target="cuda")
    with pytest.raises(lmkiln.UsageError, match="no plan for --tp 2"):
        lmkiln.load(tmp_path, tp=2)


@pytest.mark.parametrize("card", [GPU.param()])
def test_more_requests_than_a_batch_holds_ending_at_different_times(card, checkpoint, tmp_path):
    """Tokens feed back on the device while requests leave and join."""
    lmkiln.compile(checkpoint(), tmp_path, target="cuda", dtype="float16")
    oracle = models.transformers_model(checkpoint())
    prompts = [models.some_tokens(320 - 1 - index % 9, seed=index) for index in range(300)]
    with lmkiln.load(tmp_path) as engine:
        completions = engine.generate(prompts, ignore_eos=True)
    for prompt, done in list(zip(prompts, completions, strict=True))[::7]:
        logits = models.transformers_logits(oracle, prompt + done.token_ids)[len(prompt) - 1 : -1, :258]
        assert len(prompt) + len(done.token_ids) == 320
        assert (logits.max(-1).values - logits[range(len(logits)), done.token_ids]).max() < 0.02


@pytest.mark.network
def test_the_real_smollm2_answers_as_it_does_in_transformers(tmp_path):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    expected = models.transformers_model(SMOLLM2).generate(**prompt, max_new_tokens=24, do_sample=False)[0].tolist()
    with lmkiln.load(lmkiln.compile(SMOLLM2, tmp_path, target="onnx")) as engine:
        done = engine.chat(messages, max_tokens=24)
    assert done.prompt_token_ids + done.token_ids == expected
    assert ("Paris" in done.text, done.finish_reason) == (True, "stop")
