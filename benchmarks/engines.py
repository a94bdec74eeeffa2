"""Times whole serving engines over HTTP, with one checkpoint and one client program for them all.

    python -m benchmarks.engines make FOLDER llama-3-8b         writes the checkpoint; a config.json will do too
    python -m benchmarks.engines time NAME PORT -- COMMAND...   starts a server, times it, and ends it
    python -m benchmarks.engines time NAME PORT                 times a server that is running, or about to
    python -m benchmarks.engines traffic NAME PORT              the same, for the streamed figures alone

The server must call its model "m". Each figure is printed as a line of JSON, as soon as it is known.
"""

import argparse
import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.clients import Clients
from lmkiln.runtime.traffic import CLIENTS, Lengths, Percentiles, mixed_requests

EVEN = Lengths(prompt=512, answer=256)
LONG_PROMPT = 16384
SAMPLED = {"temperature": 0.7, "top_p": 0.9, "repetition_penalty": 1.05}
_START_SECONDS = 420

Results = dict[str, Any]  # by what they are called in the output


async def even_batch(count: int, clients: Clients, runs: int) -> Results:
    return {f"{count} clients, tokens/s": round(count * EVEN.answer / await clients.burst(count, EVEN, runs))}


async def sampled_batch(count: int, clients: Clients, runs: int) -> Results:
    await clients.burst(count, Lengths(16, 4), 1, **SAMPLED)  # an engine may compile its sampler at first use
    seconds = await clients.burst(count, EVEN, runs, **SAMPLED)
    return {f"{count} clients with top-p and a penalty, tokens/s": round(count * EVEN.answer / seconds)}


async def prefill(tokens: int, clients: Clients, runs: int) -> Results:
    return {f"prefill {tokens}, tokens/s": round(tokens / await clients.burst(1, Lengths(tokens, 1), runs))}


async def long_prompt(tokens: int, clients: Clients, runs: int) -> Results:
    first_token = await clients.burst(1, Lengths(tokens, 1), runs)
    last_token = await clients.burst(1, Lengths(tokens, 1 + EVEN.answer), runs)
    return {
        f"prefill {tokens}, tokens/s": round(tokens / first_token),
        f"decode after {tokens}, tokens/s": round(EVEN.answer / (last_token - first_token)),
    }


async def first_token(tokens: int, clients: Clients, runs: int) -> Results:
    streamed = await clients.stream(1, [Lengths(tokens, 2)] * 10 * runs)
    return {f"first token of a {tokens}-token prompt, ms": _milliseconds(streamed.first_tokens)[0]}


async def traffic(count: int, clients: Clients, runs: int) -> Results:
    """Always one run, which is long."""
    streamed = await clients.stream(count, mixed_requests(count))
    return {
        f"traffic, {count} clients": {
            "tokens/s": round(streamed.tokens_per_s),
            "first token p50, p99 ms": _milliseconds(streamed.first_tokens),
            "gap p50, p99 ms": _milliseconds(streamed.gaps),
        }
    }


Figure = Callable[[Clients, int], Awaitable[Results]]
WHOLE: dict[str, Figure] = {
    **{str(count): partial(even_batch, count) for count in (1, 4, 16, 64, 256)},
    "sampled": partial(sampled_batch, 64),
    "prefill": partial(prefill, 2048),
    "long": partial(long_prompt, LONG_PROMPT),
}
STREAMED: dict[str, Figure] = {
    "first-token": partial(first_token, 64),
    **{f"traffic-{count}": partial(traffic, count) for count in CLIENTS},
}


async def measure(
    port: int, figures: list[str], runs: int, server: subprocess.Popen[bytes] | None
) -> AsyncIterator[Results]:
    started = time.perf_counter()
    async with Clients(port) as clients:
        said = await _first_answer(clients, server)
        if server is not None:
            yield {"start to first answer, s": round(time.perf_counter() - started, 1)}
        yield {"says": said}
        if whole := [figure for name, figure in WHOLE.items() if name in figures]:
            await clients.burst(64, Lengths(EVEN.prompt, 16), runs=1)  # to warm up
            for figure in whole:
                yield await figure(clients, runs)
        if streamed := [figure for name, figure in STREAMED.items() if name in figures]:
            await clients.stream(32, [Lengths(64, 4 + index) for index in range(32)])  # every batch size, likewise
            for figure in streamed:
                yield await figure(clients, runs)


async def _first_answer(clients: Clients, server: subprocess.Popen[bytes] | None) -> str:
    """Waits for the server. Engines that read the checkpoint alike give the same answer."""
    deadline = time.perf_counter() + _START_SECONDS
    while time.perf_counter() < deadline and (server is None or server.poll() is None):
        with contextlib.suppress(aiohttp.ClientError):
            return await clients.ask("The same prompt for every engine.", 6)
        await asyncio.sleep(0.2)
    raise RuntimeError("The server did not start.")


def _milliseconds(seconds: list[float]) -> list[float]:
    delays = Percentiles.of(seconds)
    return [round(delays.p50, 1), round(delays.p99, 1)]


@contextlib.contextmanager
def _running(command: list[str], log: Path) -> Iterator[subprocess.Popen[bytes]]:
    with log.open("w") as output:
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        yield server
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


async def time_server(name: str, port: int, figures: list[str], runs: int, command: list[str]) -> None:
    with _running(command, Path(f"{name}.log")) if command else contextlib.nullcontext() as server:
        async for results in measure(port, figures, runs, server):
            print(json.dumps({"engine": name, **results}), flush=True)


def make(folder: Path, model: str, layers: int | None, quantised: bool) -> None:
    from benchmarks.checkpoint import write_checkpoint  # these import torch, which the clients do without
    from benchmarks.models import MODELS

    if model not in MODELS and not Path(model).is_file():
        raise SystemExit(f"{model} is no config.json, nor one of {', '.join(MODELS)}.")
    config = MODELS[model].config() if model in MODELS else json.loads(Path(model).read_text())
    write_checkpoint(folder, config, quantised, layers)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    making = verbs.add_parser("make")
    making.add_argument("folder", type=Path)
    making.add_argument("model", help="a name from benchmarks/models.py, or a config.json")
    making.add_argument("--layers", type=int, help="instead of the model's own number")
    making.add_argument("--float", action="store_true", help="float16 instead of AWQ")
    for verb, figures in {"time": [*WHOLE, *STREAMED], "traffic": [*STREAMED]}.items():
        timing = verbs.add_parser(verb)
        timing.add_argument("name", help="the engine's, for the output")
        timing.add_argument("port", type=int)
        timing.add_argument("--figures", nargs="+", choices=figures, default=figures, help="a number is of clients")
        timing.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    return parser


def main(words: list[str]) -> None:
    end = words.index("--") if "--" in words else len(words)
    given = _parser().parse_args(words[:end])
    if given.verb == "make":
        make(given.folder, given.model, given.layers, not given.float)
    else:
        asyncio.run(time_server(given.name, given.port, given.figures, given.runs, command=words[end + 1 :]))


if __name__ == "__main__":
    main(sys.argv[1:])
