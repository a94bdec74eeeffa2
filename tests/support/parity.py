"""Compiles a checkpoint, and holds the artifact to transformers."""

import copy
import itertools

import torch
import transformers

import lmkiln
from lmkiln.artifacts.reader import Artifact
from lmkiln.compiler.ir.kv import mixing_matrix, round_heads
from lmkiln.runtime.executors.batch import Batch, SeqSlice
from tests.conftest import QUICK_AWQ
from tests.support import models

# The worst row's relative error.
TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
# The oracle rounds to integers as the artifact does, but a value near the edge between two levels may go either way.
# That may add these multiples of what the rounding itself costs. Under W8A8 one flip sets off others, until the two
# sides round independently, and so differ by the square root of two.
CACHE_FLIPS, W8A8_FLIPS = 0.75, 1.5
FP8_CARDS = ("sm_89", "sm_90", "sm_100", "sm_120")


class RoundedCache(transformers.DynamicCache):
    def __init__(self, bits, config):
        super().__init__(config=config if "linear_attention" in (getattr(config, "layer_types", None) or ()) else None)
        self.bits, self.head_order = bits, models.head_order(config)

    def update(self, keys, values, *others, **named):
        if self.bits < 16:
            mix = mixing_matrix(keys.shape[-1])[self.head_order.argsort()]
            keys, values = round_heads(keys @ mix, self.bits) @ mix.T, round_heads(values, self.bits)
        return super().update(keys, values, *others, **named)


def check_parity(source, output, quant, dtype, kv_bits=(16,), **options):
    calibration = {"quant": quant} if quant in ("none", "fp8") else QUICK_AWQ | {"quant": quant}
    lmkiln.compile(source, output, dtype=dtype, kv_bits=kv_bits, **calibration, **options)
    has_fp8 = Artifact(output).manifest.plans[0].key.arch in FP8_CARDS and not options.get("no_plugins")
    oracle = models.transformers_model(source, None if quant == "none" else output, ["int8", *["fp8"] * has_fp8])
    for bits in kv_bits:
        with lmkiln.load(output, kv_bits=bits) as engine:
            _check_engine(engine, oracle, bits, dtype)


def check_cuts(engine, oracle):
    tokens = models.some_tokens(170)
    for logits in (engine.logits(tokens), logits_at_awkward_cuts(engine, tokens)):
        assert models.worst_row_error(logits, models.transformers_logits(oracle, tokens)) < TOLERANCE["float32"]


def logits_at_awkward_cuts(engine, tokens):
    """Of 170 tokens, in chunks of awkward lengths, with single tokens between them and at the end."""
    cuts = itertools.pairwise([0, 1, 3, 4, 35, 68, 133, 165, *range(166, 171)])
    chunks = (SeqSlice(tokens[start:end], start, range(6), end - start) for start, end in cuts)
    return torch.cat([engine._model.executor.forward(Batch([chunk])).float().cpu() for chunk in chunks])


@torch.no_grad()
def _check_engine(engine, oracle, bits, dtype):
    def expected(tokens):
        # The cache goes by position, because transformers has renamed it.
        cache = RoundedCache(bits, oracle.config)
        return oracle(torch.tensor([tokens]), None, None, cache).logits[0]

    tokens, unrounded = models.some_tokens(70), copy.deepcopy(oracle)
    hooked = [module._forward_pre_hooks for module in unrounded.modules() if module._forward_pre_hooks]
    for hooks in hooked:
        hooks.clear()
    cost = models.worst_row_error(models.transformers_logits(unrounded, tokens), expected(tokens))
    tolerance = TOLERANCE[dtype] + cost * (W8A8_FLIPS if hooked else CACHE_FLIPS)
    assert models.worst_row_error(engine.logits(tokens, prefill=60), expected(tokens)) < tolerance, bits

    # Through the scheduler, each chosen token is the oracle's best, or ties with it.
    prompts = [models.some_tokens(length, seed=length) for length in (1, 5, 66)]
    for prompt, done in zip(prompts, engine.generate(prompts, max_tokens=6, ignore_eos=True), strict=True):
        logits = expected(prompt + done.token_ids)[len(prompt) - 1 : -1, :258]
        chosen = logits[range(6), done.token_ids]
        assert (logits.max(-1).values - chosen).max() <= 4 * tolerance * logits.std(), bits
