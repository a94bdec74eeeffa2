"""`lmkiln run`."""

import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

import lmkiln
from lmkiln.cli.compile import artifact_for
from lmkiln.cli.flags import ArtifactOrModel, KvBits, Speculate, Target, Tp, compile_flags
from lmkiln.options import CompileOptions
from lmkiln.runtime.limits import checked_speculation

if TYPE_CHECKING:
    from lmkiln.runtime.engine import Engine

log = logging.getLogger(__name__)


def run(
    context: Context,
    model: ArtifactOrModel,
    prompt: Annotated[str | None, Argument(help="Leave it out for an interactive chat.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    image: Annotated[
        list[Path] | None,
        Option(exists=True, dir_okay=False, metavar="FILE", help="Goes with the first question. It can repeat."),
    ] = None,
    max_tiles: Annotated[int | None, Option(min=1, help="In one image's grid. [default: the model's]")] = None,
    max_pixels: Annotated[int | None, Option(min=1, help="In one image, once it is resized.")] = None,
    max_tokens: Annotated[int | None, Option(help="[default: until the model stops]")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. [default: the model's]")] = None,
    top_k: Annotated[int | None, Option(help="[default: the model's]")] = None,
    top_p: Annotated[float | None, Option(help="[default: the model's]")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    target: Target = "auto",
    tp: Tp = None,
    kv_bits: KvBits = None,
    speculate: Speculate = "auto",
) -> None:
    """Answer a prompt, or chat."""
    from lmkiln.runtime.sampling.params import SamplingParams

    options = CompileOptions.of(**compile_flags(context))
    settings = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    SamplingParams.resolve(settings, {})  # a bad value should not wait for a compile and a load
    checked_speculation(speculate)
    if image and raw:
        raise lmkiln.UsageError("--image needs the chat template, so it cannot go with --raw.")
    images = [{"type": "image_url", "image_url": {"url": path}} for path in image or []]
    artifact = artifact_for(model, options)
    with lmkiln.load(
        artifact, target=target, tp=tp, kv_bits=kv_bits, max_tiles=max_tiles, max_pixels=max_pixels, speculate=speculate
    ) as engine:
        history: list[dict[str, Any]] = []
        for text in _typed_lines() if prompt is None else [prompt]:
            question = {"role": "user", "content": [*([] if history else images), {"type": "text", "text": text}]}
            try:
                answer = _stream_to_stdout(engine, text if raw else [*history, question], settings)
            except lmkiln.UsageError as error:
                if prompt is not None or not sys.stdin.isatty():
                    raise
                log.warning("%s Starting a new conversation.", error)
                history = []
            else:
                history += [question, {"role": "assistant", "content": answer}]


def _typed_lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        print("Type a message. Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        if interactive:
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _stream_to_stdout(engine: "Engine", prompt: Any, settings: Any) -> str:
    pieces = []
    for piece in engine.stream(prompt, **settings):
        print(piece, end="", flush=True)
        pieces.append(piece)
    print(flush=True)
    return "".join(pieces)
