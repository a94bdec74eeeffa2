"""The command line. Heavy imports wait inside the commands, so that `--help` is instant."""

import dataclasses
import faulthandler
import io
import json
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import lmkiln
from lmkiln import terminal
from lmkiln.options import CALIBRATION_SAMPLES, CALIBRATION_SEQLEN, DTYPES, QUANTISATIONS, CompileOptions

if TYPE_CHECKING:
    from lmkiln.runtime.engine import Engine

log = logging.getLogger(__name__)
app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Quant = Annotated[str, Option(metavar="|".join(QUANTISATIONS), help="How to quantise the weights.")]
GroupSize = Annotated[int | None, Option(help="32, 64 or 128. [default: the largest that fits]")]
Dtype = Annotated[str, Option(metavar="|".join(DTYPES), help="The activations' type.")]
Arch = Annotated[list[str] | None, Option(help="Such as sm_86. Repeats. [default: this machine's GPU]")]
NoPlugins = Annotated[bool, Option("--no-plugins", help="For tensorrt: standard layers only, with the weights inside.")]
SessionLen = Annotated[int | None, Option(help="The most tokens in a prompt and its answer. [default: the model's]")]
Calib = Annotated[Path | None, Option(help="A text file to calibrate on. [default: a built-in mix]")]
CalibSamples = Annotated[int | None, Option(help=f"Calibration windows. [default: {CALIBRATION_SAMPLES}]")]
CalibSeqlen = Annotated[int | None, Option(help=f"Tokens in each. [default: {CALIBRATION_SEQLEN}]")]
RandomWeights = Annotated[bool, Option("--random-weights", help="Needs only config.json; for timing and sizing.")]
ArtifactPath = Annotated[Path, Argument(help="A compiled artifact.")]
Target = Annotated[str, Option(help="The plan to run: auto, cuda, tensorrt or onnx.")]
Tp = Annotated[int | None, Option(help="The plan's tensor-parallel degree.")]
KvBits = Annotated[int | None, Option(help="The plan's KV cache precision.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def main() -> None:
    terminal.show_logs()
    faulthandler.enable()  # a crash in a native library says where it happened
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model may write what the terminal's encoding lacks
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except lmkiln.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"lmkiln {lmkiln.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Compile a Hugging Face language model once, and run it, checked, on many machines."""


@app.command()
def compile(
    context: typer.Context,
    model: Annotated[str, Argument(help="A hub name or a folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The artifact to write.")],
    quant: Quant = "none",
    group_size: GroupSize = None,
    dtype: Dtype = "auto",
    target: Annotated[list[str] | None, Option(help="auto, cuda, tensorrt or onnx. Repeats. [default: auto]")] = None,
    arch: Arch = None,
    tp: Annotated[list[int] | None, Option(help="Tensor-parallel degree. Repeats. [default: 1]")] = None,
    kv_bits: Annotated[list[int] | None, Option(help="KV cache precision. Repeats. [default: all there are]")] = None,
    no_plugins: NoPlugins = False,
    session_len: SessionLen = None,
    calib: Calib = None,
    calib_samples: CalibSamples = None,
    calib_seqlen: CalibSeqlen = None,
    random_weights: RandomWeights = False,
) -> None:
    """Compile a model into an artifact."""
    print(_compile(model, output, _compile_options(context)))


@app.command()
def run(
    context: typer.Context,
    model: Annotated[str, Argument(help="An artifact, or a model to compile into the cache first.")],
    prompt: Annotated[str | None, Argument(help="Leave it out for an interactive chat.")] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    max_tokens: Annotated[int | None, Option(help="[default: until the model stops]")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy. [default: the model's]")] = None,
    top_k: Annotated[int | None, Option(help="[default: the model's]")] = None,
    top_p: Annotated[float | None, Option(help="[default: the model's]")] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    target: Target = "auto",
    tp: Tp = None,
    kv_bits: KvBits = None,
    quant: Quant = "none",
    group_size: GroupSize = None,
    dtype: Dtype = "auto",
    arch: Arch = None,
    no_plugins: NoPlugins = False,
    session_len: SessionLen = None,
    calib: Calib = None,
    calib_samples: CalibSamples = None,
    calib_seqlen: CalibSeqlen = None,
    random_weights: RandomWeights = False,
) -> None:
    """Answer a prompt, or chat."""
    from lmkiln.runtime.sampling import Sampling

    settings = {"max_tokens": max_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    Sampling.resolve(settings, {})  # a bad value should not wait for a compile and a load
    with lmkiln.load(_artifact_for(model, _compile_options(context)), target=target, tp=tp, kv_bits=kv_bits) as engine:
        history: list[dict[str, str]] = []
        for text in _typed_lines() if prompt is None else [prompt]:
            question = {"role": "user", "content": text}
            try:
                answer = _stream_to_stdout(engine, text if raw else [*history, question], settings)
            except lmkiln.UsageError as error:
                if prompt is not None or not sys.stdin.isatty():
                    raise
                log.warning("%s Starting a new conversation.", error)
                history = []
            else:
                history += [question, {"role": "assistant", "content": answer}]


@app.command()
def bench(
    artifact: ArtifactPath,
    baseline: Annotated[
        Path | None, Argument(help="Another artifact, such as the float build, to compare with.")
    ] = None,
    batch: Annotated[str | None, Option(help="Decode batch sizes. [default: those of 1,16,64,256 that fit]")] = None,
    context: Annotated[int, Option(min=1, help="Tokens in each decoding sequence.")] = 512,
    prefill: Annotated[int, Option(min=0, help="Tokens in the timed prompt; 0 for none.")] = 2048,
    target: Target = "auto",
    tp: Tp = None,
    kv_bits: KvBits = None,
    as_json: Json = False,
) -> None:
    """Time decode and prefill through the engine loop."""
    from lmkiln.bench import compare, format_report, parse_batches, run_bench
    from lmkiln.runtime.loading import load_model

    batches = None if batch is None else parse_batches(batch)
    folders = [artifact] if baseline is None else [artifact, baseline]
    first, *others = (
        run_bench(load_model(folder, target, tp, kv_bits), batches, context, prefill) for folder in folders
    )
    report = compare(first, others[0]) if others else first
    print(json.dumps(dataclasses.asdict(report), indent=2) if as_json else format_report(report))


@app.command()
def inspect(artifact: ArtifactPath, as_json: Json = False) -> None:
    """Describe an artifact and its plans."""
    from lmkiln import summary
    from lmkiln.artifacts.reader import Artifact

    opened = Artifact(artifact)
    print(json.dumps(summary.as_json(opened), indent=2) if as_json else summary.as_text(opened, with_ops=True))


def _compile_options(context: typer.Context) -> CompileOptions:
    return CompileOptions.of(**{field.name: context.params[field.name] for field in dataclasses.fields(CompileOptions)})


def _compile(model: str, output: Path, options: CompileOptions) -> str:
    from lmkiln import summary
    from lmkiln.artifacts.reader import Artifact
    from lmkiln.pipeline import compile_model

    with terminal.progress_bar() as report:
        compile_model(model, output, options, report)
    return summary.as_text(Artifact(output), with_ops=False)


def _artifact_for(model: str, options: CompileOptions) -> Path:
    from lmkiln.artifacts.reader import is_artifact

    if is_artifact(Path(model)):
        if dataclasses.replace(options, target=(), tp=(), kv_bits=()) != CompileOptions():
            raise lmkiln.UsageError(f"{model} is already compiled, so it takes none of `compile`'s options.")
        return Path(model)

    from lmkiln.cache import cache_folder

    folder = cache_folder(model, options)
    if not is_artifact(folder):
        print(_compile(model, folder, options), file=sys.stderr)
    return folder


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
