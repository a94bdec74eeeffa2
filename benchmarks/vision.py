"""Questions about photographs, on a real model's sizes with random weights: AWQ against float16.

Every request brings a new image of a megapixel and takes 128 tokens. A client sends its next once it has an answer.
"""

import argparse
import dataclasses
import io
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from PIL import Image

import lmkiln
from lmkiln.plugins.cuda.architectures import local_gpu
from lmkiln.runtime.core.prompts import Prompt
from lmkiln.runtime.engine import request_maker
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.loader import LoadedModel, load_model
from lmkiln.runtime.multimodal.feature_cache import FeatureCache
from lmkiln.runtime.sampling.params import SamplingParams

CLIENTS = (1, 8, 32)
SIZE = (1216, 832)
OUTPUT_TOKENS = 128
ROUNDS = 3
BUILDS = {"float16": "none", "awq": "awq"}

INTERNVL = {
    "model_type": "internvl_chat",
    "llm_config": {
        "model_type": "internlm2",
        "num_hidden_layers": 24,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 92553,
        "max_position_embeddings": 8192,
        "bias": False,
    },
    "vision_config": {
        "num_hidden_layers": 24,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_attention_heads": 16,
        "image_size": 448,
        "norm_type": "layer_norm",
        "qkv_bias": True,
        "qk_normalization": False,
    },
    "dynamic_image_size": True,
    "max_dynamic_patch": 12,
    "use_thumbnail": True,
    "ps_version": "v2",
    "template": "internlm2-chat",
    "system_message": "You are a helpful assistant.",
}
QWEN = {
    "model_type": "qwen3_vl",
    "text_config": {
        "num_hidden_layers": 36,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936,
        "max_position_embeddings": 8192,
    },
    "vision_config": {},  # its tower has the defaults
}
MODELS: dict[str, dict[str, Any]] = {"qwen3-vl-8b": QWEN, "internvl2-2b": INTERNVL}
TINY = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": 501, "num_hidden_layers": 1, "depth": 1}
TINY_TOWER = {"image_size": 128, "patch_size": 64, "deepstack_visual_indexes": [0]}
QWEN_TEMPLATE = (
    "{% for part in messages[0].content %}{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' "
    "else part.text }}{% endfor %}"
)


def write_model(folder: Path, name: str, tiny: bool) -> Path:
    config = MODELS[name] | {"dtype": "float16"}
    [decoder] = config.keys() & {"llm_config", "text_config"}
    if tiny:
        config |= {decoder: config[decoder] | TINY, "vision_config": config["vision_config"] | TINY | TINY_TOWER}
    # A token for each byte, and then enough others that sampling covers the whole vocabulary.
    special = ["<|im_start|>", "<|im_end|>", "<img>", "<IMG_CONTEXT>", "</img>"]
    special += ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"w{index}" for index in range(len(pieces), config[decoder]["vocab_size"] - len(special))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(QWEN_TEMPLATE)  # InternVL has its own
    return folder


def read_prompts(model: LoadedModel, count: int) -> tuple[list[Prompt], float]:
    """Also the median seconds that one takes on the host: decoding a JPEG, resizing it and tokenising."""
    prompter, prompts, times = request_maker(model, prefix_caching=False).prompter, [], []
    for seed in range(count):
        colours = np.random.default_rng(seed).integers(256, size=(80, 120, 3), dtype=np.uint8)
        Image.fromarray(colours).resize(SIZE).save(file := io.BytesIO(), "JPEG", quality=85)
        content = [{"type": "image", "image": file.getvalue()}, {"type": "text", "text": "Describe this image."}]
        start = time.perf_counter()
        prompts.append(prompter.chat([{"role": "user", "content": content}]))
        times.append(time.perf_counter() - start)
    return prompts, statistics.median(times)


def serve(model: LoadedModel, prompts: list[Prompt], clients: int) -> dict[str, float]:
    """Milliseconds of the engine's time for each request: in all, and by phase."""
    assert model.vision is not None
    vision = dataclasses.replace(model.vision, features=FeatureCache(model.vision.features.encoder))
    loop, maker = dataclasses.replace(model, vision=vision).new_loop(), request_maker(model, prefix_caching=False)
    sampling = SamplingParams.resolve({"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "temperature": 0}, {})
    requests = [request for prompt in prompts for request in maker.make(prompt, sampling)]
    waiting, idle, start = requests[::-1], clients, time.perf_counter()
    while waiting or loop.busy:
        while waiting and idle:
            loop.add(waiting.pop())
            idle -= 1
        idle += sum(request.finish_reason is not None for request in loop.step())
    seconds = {"total": time.perf_counter() - start, **loop.seconds}
    assert all(len(request.token_ids) == request.prompt_length + OUTPUT_TOKENS for request in requests)
    assert vision.features.tiles_encoded == sum(len(image.tiles) for prompt in prompts for image in prompt.images)
    return {phase: round(1e3 * spent / len(requests), 2) for phase, spent in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="only try the benchmark, on a tiny model and the CPU")
    parser.add_argument("--model", choices=MODELS, default="qwen3-vl-8b")
    arguments = parser.parse_args()
    tiny = arguments.tiny
    with tempfile.TemporaryDirectory() as temporary:
        source, models = write_model(Path(temporary, "model"), arguments.model, tiny), {}
        for build, quant in BUILDS.items():
            target, output = "onnx" if tiny else "cuda", Path(temporary, build)
            lmkiln.compile(source, output, quant=quant, target=target, kv_bits=16, random_weights=True)
            models[build] = load_model(output, limits=Limits(cache_share=0.4))
    prompts, reading = read_prompts(models["awq"], 2 * max(CLIENTS))

    results = {}
    for clients in CLIENTS:
        load = prompts[: max(2 * clients, 4)]
        # The builds take turns. The first round warms the libraries up, and is left out.
        _, *rounds = ({build: serve(models[build], load, clients) for build in BUILDS} for _ in range(1 + ROUNDS))
        by_speed = {build: sorted((each[build] for each in rounds), key=lambda ms: ms["total"]) for build in BUILDS}
        results[clients] = {build: runs[ROUNDS // 2] for build, runs in by_speed.items()}

    def speed_up(clients: int, added_ms: float = 0) -> float:
        float16, awq = (results[clients][build]["total"] + added_ms for build in BUILDS)
        return round(float16 / awq, 3)

    report = {
        "card": str(local_gpu()),
        "prompt_tokens": len(prompts[0].token_ids),
        "reading_ms": round(1e3 * reading, 1),
        "ms_per_request": results,
        "awq_speed_up": {str(c): speed_up(c) for c in CLIENTS} | {"1, with reading": speed_up(1, 1e3 * reading)},
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
