"""Holds a compiled vision-language model to transformers."""

import contextlib
import copy
import itertools

import torch

import lmkiln
from lmkiln.artifacts.plans import DTYPES, pages_for
from lmkiln.runtime.engine import Engine, request_maker
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from lmkiln.runtime.loader import load_model
from lmkiln.runtime.multimodal.inputs import grids_of
from tests.support.models import worst_row_error
from tests.support.parity import TOLERANCE
from tests.support.vision import models
from tests.support.vision.models import picture, question

IMAGES = [picture(70, 50, seed=1), picture(20, 20, seed=2), picture(25, 48, seed=3)]  # InternVL's 7, 1 and 3 tiles
MESSAGES = [question("A?", *IMAGES[:2]), {"role": "assistant", "content": "B."}, question("C?", IMAGES[2])]


def check_parity(source, output, dtype, **options):
    lmkiln.compile(source, output, dtype=dtype, kv_bits=16, **options)
    check_artifact(source, output, dtype)


def check_artifact(source, artifact, dtype, tp=None):
    oracle, model = models.transformers_model(source), load_model(artifact, tp=tp)
    with contextlib.closing(Engine(model)) as engine:
        prompt = request_maker(model, prefix_caching=False).prompter.chat(MESSAGES)
        features = model.vision.features.encoder.encode([tile.pixels for each in prompt.images for tile in each.tiles])
        assert worst_row_error(features, models.transformers_features(oracle, IMAGES)) < TOLERANCE[dtype]

        # Prefill in chunks that end within tiles, one of them a single token; then decode.
        ids, executor, within = prompt.token_ids, model.executor, prompt.images[0].start + 13
        cuts = [0, within, within + 1, prompt.images[2].start + 4, *range(len(ids) - 3, len(ids) + 1)]
        pages, logits = range(pages_for(len(ids), executor.plan.page_size)), []
        for start, end in itertools.pairwise(cuts):
            [rows] = model.vision.features.rows_for([(prompt.images, start, end)])
            seq = SeqSlice(ids[start:end], start, pages, end - start, rows, grids=grids_of(prompt.images))
            logits.append(executor.forward(Batch([seq])).float().cpu())
        expected, allowed = models.transformers_logits(oracle, ids, IMAGES), TOLERANCE[dtype]
        if executor.plan.states and dtype != "float32":  # the yardstick of every recurrent model: transformers' own
            rounded = models.transformers_logits(copy.deepcopy(oracle).to(DTYPES[dtype]), ids, IMAGES)
            allowed = 2 * worst_row_error(rounded, expected)
        assert worst_row_error(torch.cat(logits), expected) < allowed

        # Through the scheduler, in one batch, each chosen token is the oracle's best, or ties with it.
        other = [picture(48, 25, seed=4)]
        answers = engine.generate([MESSAGES, [question("D?", *other)]], max_tokens=3, ignore_eos=True)
        for done, images in zip(answers, (IMAGES, other), strict=True):
            # transformers would take a generated placeholder for part of an image.
            count = [*done.token_ids[:-1], models.PLACEHOLDER].index(models.PLACEHOLDER) + 1
            expected = models.transformers_logits(oracle, done.prompt_token_ids + done.token_ids[: count - 1], images)
            expected = expected[-count:, : model.tokenizer.size]
            chosen = expected[range(count), done.token_ids[:count]]
            assert (expected.max(-1).values - chosen).max() <= 4 * allowed * expected.std()
