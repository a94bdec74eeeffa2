"""The real SmolVLM-256M on real photographs, against transformers, in float and in AWQ."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import lmkiln
from lmkiln.artifacts.plans import pages_for
from lmkiln.artifacts.reader import Artifact
from lmkiln.runtime.engine import Engine, request_maker
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.loader import load_model
from tests.support.server.running import serving
from tests.support.vision.models import data_url

pytestmark = [pytest.mark.real_model, pytest.mark.network]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
SUBJECTS = {"chelsea.png": "cat", "coffee.png": "cup", "rocket.jpg": "rocket"}  # from scikit-image, which credits them
TARGETS = ["onnx", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def photographs():
    found = importlib.util.find_spec("skimage")
    assert found, "`make test-models` installs the photographs"
    return Path(found.origin).with_name("data")


def chat_about(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": QUESTION}]}]


def transformers_inputs(path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(MODEL), tokenizer, 64
    )
    text = tokenizer.apply_chat_template(chat_about(None), add_generation_prompt=True, tokenize=False)
    return processor(text=text, images=[Image.open(path)], return_tensors="pt")


@pytest.mark.parametrize("target", TARGETS)
def test_token_ids_pixels_and_logits_are_transformers(photographs, tmp_path, monkeypatch, target):
    monkeypatch.delenv("LMKILN_VERIFY")
    artifact = lmkiln.compile(
        MODEL, tmp_path, target=target, dtype="float32" if target == "onnx" else "float16", kv_bits=16
    )
    assert [each.ran for each in Artifact(artifact).manifest.comparisons] == [True, True]
    model = load_model(artifact, limits=Limits(cache_share=0.05))
    executor, prompter = model.executor, request_maker(model, False).prompter
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).to(executor.device)
    with Engine(model):
        for name in SUBJECTS:
            prompt, theirs = prompter.chat(chat_about(photographs / name)), transformers_inputs(photographs / name)
            ids = prompt.token_ids
            assert ids == theirs.input_ids[0].tolist()
            pixels = torch.from_numpy(np.stack([tile.pixels for image in prompt.images for tile in image.tiles]))
            assert torch.equal(pixels, (theirs.pixel_values[0].permute(0, 2, 3, 1) * 127.5 + 127.5).round().byte())

            pages, logits = range(pages_for(len(ids), executor.plan.page_size)), []
            for start in range(0, len(ids), 300):
                chunk = ids[start : start + 300]
                [rows] = model.vision.features.rows_for([(prompt.images, start, start + len(chunk))])
                logits.append(
                    executor.forward(Batch([SeqSlice(chunk, start, pages, len(chunk), rows)])).float().clone()
                )
            with torch.no_grad():
                expected = oracle(**theirs.to(executor.device)).logits[0].log_softmax(-1)
            kl = (expected.exp() * (expected - torch.cat(logits).log_softmax(-1))).sum(-1)
            print(f"{name}: KL {kl.mean():.2g}, and {kl.max():.2g} at worst")
            assert kl.mean() < (1e-6 if target == "onnx" else 2e-3)


@pytest.mark.parametrize("quant", ["none", "awq"])
@pytest.mark.parametrize("target", TARGETS)
def test_run_and_the_server_say_what_is_in_them(photographs, tmp_path, target, quant):
    """The context is short, or `run` would take most of a card that other tests share."""
    artifact = lmkiln.compile(MODEL, tmp_path / "out", target=target, quant=quant, kv_bits=16, session_len=1280)
    options = ["--image", photographs / "chelsea.png", "--max-tokens", "40", "--temperature", "0"]
    command = [sys.executable, "-m", "lmkiln", "run", artifact, QUESTION, *options]
    assert "cat" in subprocess.run(command, capture_output=True, text=True, check=True).stdout.lower()

    with serving(artifact, "--cache-max-entry-count", 0.05, module="lmkiln") as server:
        for name, subject in SUBJECTS.items():
            image = {"type": "image_url", "image_url": {"url": data_url((photographs / name).read_bytes())}}
            messages = [{"role": "user", "content": [image, {"type": "text", "text": QUESTION}]}]
            reply = server.client.chat.completions.create(
                model=str(artifact), messages=messages, max_tokens=40, temperature=0
            )
            print(name, reply.choices[0].message.content)
            assert subject in reply.choices[0].message.content.lower()
