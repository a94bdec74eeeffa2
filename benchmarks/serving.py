"""Streaming HTTP clients against the engine's own loop, on random weights.

Both sides get the same work: every client sends prompts of its own, one after another, and reads answers of a fixed
length. The engine's side has no text and no HTTP. The server, and the clients, are processes of their own.
"""

import argparse
import asyncio
import gc
import json
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import tokenizers
import torch

import lmkiln
from benchmarks.models import MODELS, Model
from lmkiln.plugins.cuda.architectures import local_gpu
from lmkiln.runtime.core.request import Request
from lmkiln.runtime.loader import load_model
from lmkiln.runtime.sampling.params import SamplingParams

TINY = Model("llama", 2, 128, 256, 2, 1, 1024, head_dim=64)
SETTINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05},
}


@dataclass(frozen=True)
class Load:
    prompts: list[list[list[int]]]  # by client
    settings: dict

    @property
    def tokens(self) -> int:
        return sum(map(len, self.prompts)) * self.settings["max_tokens"]


@dataclass
class Latencies:
    first_token: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)


def compiled(name: str, folder: Path) -> Path:
    """With a word for each id, so that every token has text to send."""
    model, artifact = MODELS.get(name, TINY), folder / f"{name}-served"
    if not artifact.exists():
        source = model.write_config(folder / f"{name}-with-words")
        words = {f"w{index}": index for index in range(model.vocabulary)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        tokenizer.save(str(source / "tokenizer.json"))
        lmkiln.compile(source, artifact, quant="awq", kv_bits=16, random_weights=True)
    return artifact


def engine_speeds(artifact: Path, loads: dict[str, Load]) -> dict[str, float]:
    model, speeds = load_model(artifact), {}
    gc.freeze()  # as the server does
    for name, load in loads.items():
        loop, sampling = model.new_loop(), SamplingParams.resolve(load.settings, {})
        later = {}  # the prompts that each running request's client has left
        start, ready = time.perf_counter(), list(load.prompts)
        while ready or loop.busy:
            for first, *rest in ready:
                request = Request(first, sampling, model.executor.context, end_ids=(), text=None)
                later[request] = rest
                loop.add(request)
            ready = [rest for request in loop.step() if request.finish_reason and (rest := later.pop(request))]
        speeds[name] = load.tokens / (time.perf_counter() - start)
    model.close()
    gc.unfreeze()
    return speeds


async def stream(port: int, prompt: list[int], settings: dict, latencies: Latencies) -> None:
    """Bare sockets, so that the clients cost little beside the server."""
    text = " ".join(f"w{token}" for token in prompt)
    body = json.dumps({"prompt": text, "stream": True, **settings})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n"
    last, words = time.perf_counter(), 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"{head}Content-Type: application/json\r\nConnection: close\r\n\r\n{body}".encode())
    async for line in reader:
        if line.startswith(b"data: {"):
            now = time.perf_counter()
            (latencies.between_tokens if words else latencies.first_token).append(now - last)
            last, words = now, words + len(json.loads(line[6:])["choices"][0]["text"].split())
    writer.close()
    assert words == settings["max_tokens"], f"the server sent {words} tokens"


async def served_speed(port: int, load: Load) -> tuple[float, Latencies]:
    async def client(prompts: list[list[int]]) -> None:
        for prompt in prompts:
            await stream(port, prompt, load.settings, latencies)

    latencies, start = Latencies(), time.perf_counter()
    await asyncio.gather(*map(client, load.prompts))
    return load.tokens / (time.perf_counter() - start), latencies


def served_speeds(artifact: Path, loads: dict[str, Load]) -> dict[str, tuple[float, Latencies]]:
    command = [sys.executable, "-m", "lmkiln", "serve", str(artifact), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = int(server.stdout.readline().rpartition(":")[2])
            return {name: asyncio.run(served_speed(port, load)) for name, load in loads.items()}
        finally:
            server.terminate()


def percentiles(seconds: list[float]) -> dict[str, float]:
    return {f"p{rank}": round(1e3 * float(np.percentile(seconds, rank)), 1) for rank in (50, 99)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=[*MODELS, "tiny"], nargs="?", default="llama-3-8b")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--requests", type=int, default=2, help="from each client")
    parser.add_argument("--prompt", type=int, default=256, help="tokens")
    parser.add_argument("--answer", type=int, default=256, help="tokens")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the artifact between runs")
    arguments = parser.parse_args()
    ids, generator = range(MODELS.get(arguments.model, TINY).vocabulary), random.Random(0)

    def prompts(count: int) -> list[list[list[int]]]:
        """All different, so that the prefix cache gives the server nothing."""
        return [[generator.choices(ids, k=arguments.prompt) for _ in range(count)] for _ in range(arguments.clients)]

    loads = {}
    for name, settings in SETTINGS.items():
        loads[f"warming up {name}"] = Load(prompts(1), {**settings, "max_tokens": 16})
        loads[name] = Load(prompts(arguments.requests), {**settings, "max_tokens": arguments.answer})
    with tempfile.TemporaryDirectory() as temporary:
        artifact = compiled(arguments.model, arguments.keep or Path(temporary))
        engine = engine_speeds(artifact, loads)
        gc.collect()
        gc.freeze()  # a collection's pause would be blamed on the server
        torch.cuda.empty_cache()
        served = served_speeds(artifact, loads)

    report = {"card": str(local_gpu())}
    for name in SETTINGS:
        speed, latencies = served[name]
        report[name] = {
            "tokens_per_s": {"engine": round(engine[name]), "served": round(speed)},
            "ratio": round(speed / engine[name], 3),
            "first_token_ms": percentiles(latencies.first_token),
            "between_tokens_ms": percentiles(latencies.between_tokens),
        }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
