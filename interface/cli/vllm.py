"""What the flags of `vllm serve` mean to `lmkiln serve`. The tables are laid out as `lmdeploy`'s are."""

import functools
import json
import logging
import re
from collections.abc import Callable
from decimal import Decimal

from lmkiln.cli.flags import choice
from lmkiln.errors import UsageError

log = logging.getLogger(__name__)

RENAMED = {
    "--served-model-name": "--model-name",
    "--tensor-parallel-size": "--tp",
    "--max-num-seqs": "--max-batch-size",
    "--api-key": "--api-keys",
    "--uvicorn-log-level": "--log-level",
    "--lora-modules": "--adapters",
}
LISTS = ("--served-model-name", "--api-key", "--lora-modules")
SHORT = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
}
IGNORED = {
    "--enable-auto-tool-choice": (0, "tools always work"),
    "--enable-lora": (0, "--adapters is enough"),
    "--max-loras": (1, "a step may hold every adapter"),
    "--max-lora-rank": (1, "a compile makes room for the adapters that are named, or for its --lora-rank"),
    "--enable-chunked-prefill": (0, "prompts always go in chunks"),
    "--enable-prompt-tokens-details": (0, "usage always has them"),
    "--enable-expert-parallel": (0, "--tp is the only way to split a model"),
    "--enforce-eager": (0, "steps replay CUDA graphs wherever a plan has them"),
    "--async-scheduling": (0, "on a GPU, steps always overlap their scheduling"),
    "--compilation-config": (1, "a plan is compiled ahead of time"),
    "--attention-backend": (1, "a plan has its own attention"),
    "--block-size": (1, "a plan's page size is compiled in"),
    "--swap-space": (1, "a preempted sequence is computed again"),
    "--disable-custom-all-reduce": (0, "ranks use the device's own collectives"),
    "--guided-decoding-backend": (1, "llguidance enforces every grammar"),
    "--chat-template-content-format": (1, "a template is given content in the form that it needs"),
    "--limit-mm-per-prompt": (1, "the context, --max-tiles and --max-pixels bound a prompt's images"),
    "--enable-log-requests": (0, "each request has a line, and its content is never logged"),
    "--disable-log-requests": (0, "--log-level WARNING leaves out the line for each request"),
    "--disable-uvicorn-access-log": (0, "--log-level WARNING leaves out the line for each request"),
    "--disable-log-stats": (0, "statistics go only to /metrics"),
}
REFUSED: dict[str, tuple[tuple[str, ...], str]] = {
    "--pipeline-parallel-size": (("1",), "Use --tp."),
    "--speculative-config": ((), "Use --speculate, and compile with --draft for a draft model."),
    "--rope-scaling": ((), "Set rope_scaling with --hf-overrides."),
    "--override-generation-config": ((), "Send the settings with each request."),
    "--seed": (("0",), "Send a seed with each request."),
    "--tokenizer": ((), "Put the tokenizer's files in the model's folder."),
    "--tokenizer-mode": (("auto", "hf"), "The model's tokenizer.json and chat template are used."),
    "--load-format": (("auto", "safetensors"), "The format is detected. For dummy weights, use --random-weights."),
    "--config-format": (("auto", "hf"), "The model's config.json is used."),
    "--cpu-offload-gb": (("0",), "Quantise the model, or use --tp."),
    "--runner": (("auto", "generate"), "lmkiln only generates."),
    "--task": (("auto", "generate"), "lmkiln only generates."),
    "--hf-token": ((), "Set HF_TOKEN."),
}
# Those of the families that lmkiln runs. The template says which tags hold the thinking, so all mean the same.
REASONING_PARSERS = ("deepseek_r1", "deepseek_v3", "qwen3", "glm45", "glm47", "mistral", "gemma4", "openai_gptoss")

_DTYPES = {"half": "float16", "float": "float32"}
_KV_BITS = {"auto": None, "float16": 16, "bfloat16": 16, "int8_per_token_head": 8, "int4_per_token_head": 4}
_KV_BITS |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2"), 8)
_QUANTISATIONS = {
    "fp8": "--quant=fp8",  # which quantises a float checkpoint, and keeps an FP8 one
    **dict.fromkeys(("awq", "awq_marlin"), "--model-format=awq"),
    **dict.fromkeys(("gptq", "gptq_marlin"), "--model-format=gptq"),
    "compressed-tensors": "--model-format=compressed-tensors",
}
_MULTIPLES = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}


def _token_count(ours: str, value: str) -> list[str]:
    """As in 4096, 32k (thousands) or 32K (times 1,024). `auto` and -1 leave it to the model and the memory."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", value):
        return [f"{ours}={int(Decimal(match[1]) * _MULTIPLES[match[2]])}"]
    return [] if value in ("auto", "-1") else [f"{ours}={value}"]


def _kv_cache_dtype(value: str) -> list[str]:
    bits = choice("--kv-cache-dtype", value, _KV_BITS)
    if value.startswith("fp8"):
        log.warning("--kv-cache-dtype %s gives lmkiln's 8-bit cache, which is int8 with scales.", value)
    return [f"--kv-bits={bits}"] if bits else []


def _replicas(value: str) -> list[str]:
    """In both engines 1 is the default, so it asks for a plain server, which needs no Ray."""
    return [] if value == "1" else [f"--replicas={value}"]


def _json_list(ours: str, value: str) -> list[str]:
    try:
        items = json.loads(value)
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise UsageError(f"""{ours.replace("allow", "allowed")} takes a JSON list, like '["*"]', not {value!r:.60}.""")
    return [f"{ours}={item}" for item in items]


# From the flag's value to our flags.
CONVERTED: dict[str, Callable[[str], list[str]]] = {
    "--max-model-len": functools.partial(_token_count, "--session-len"),
    "--max-num-batched-tokens": functools.partial(_token_count, "--max-prefill-token-num"),
    **dict.fromkeys(("--data-parallel-size", "--dp"), _replicas),  # the second is LMDeploy's
    "--dtype": lambda value: [f"--dtype={_DTYPES.get(value, value)}"],
    "--kv-cache-dtype": _kv_cache_dtype,
    "--quantization": lambda value: [choice("--quantization", value, _QUANTISATIONS)],
    "--allowed-origins": functools.partial(_json_list, "--allow-origins"),
    "--allowed-methods": functools.partial(_json_list, "--allow-methods"),
    "--allowed-headers": functools.partial(_json_list, "--allow-headers"),
}
