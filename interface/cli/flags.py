"""Arguments and flags that several commands take."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from lmkiln.errors import UsageError
from lmkiln.options import CALIBRATION_SAMPLES, CALIBRATION_SEQLEN, DTYPES, QUANTISATIONS
from lmkiln.runtime.limits import SPECULATIONS


def folder(given: str) -> Path:
    """Parses an argument that names an artifact."""
    from lmkiln.artifacts.hub import locate_artifact

    return locate_artifact(given)


def choice(flag: str, value: str | None, choices: Mapping[str, Any]) -> Any:
    if value is None:
        return None
    if value not in choices:
        raise UsageError(f"There is no {flag} {value!r}. Choose from: {', '.join(choices)}.")
    return choices[value]


ArtifactPath = Annotated[Path, Argument(parser=folder, help="An artifact's folder, or owner/name on the hub.")]
ArtifactOrModel = Annotated[str, Argument(help="An artifact, or a model to compile into the cache first.")]
Target = Annotated[str, Option(help="The plan to run: auto, cuda, tensorrt, ascend or onnx.")]
Tp = Annotated[int | None, Option(help="The plan's tensor-parallel degree.")]
KvBits = Annotated[int | None, Option(help="The plan's KV cache precision: 16, 8 or 4.")]
Speculate = Annotated[
    str, Option(metavar="|".join(SPECULATIONS), help="Drafts tokens, to answer sooner. It never changes an answer.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# Each command spells the other three, which choose plans: they repeat in `compile`, and not where one plan is run.
_PLAN_CHOICES = ("target", "tp", "kv_bits")


def _compile_flags(
    revision: Annotated[str | None, Option(help="A branch, tag or commit of a model on the hub.")] = None,
    adapter: Annotated[
        str | None, Option(metavar="DIR", help="A PEFT LoRA to merge before quantising: a folder or a hub name.")
    ] = None,
    lora_rank: Annotated[
        int | None, Option(metavar="N", help="Makes room for adapters up to this rank, which `serve --adapters` names.")
    ] = None,
    draft: Annotated[
        str | None, Option(metavar="MODEL", help="A smaller model or artifact, which drafts tokens for speculation.")
    ] = None,
    quant: Annotated[
        str | None, Option(metavar="|".join(QUANTISATIONS), help="For the weights. [default: none]")
    ] = None,
    w_bits: Annotated[int | None, Option(metavar="4|8", help="LMDeploy's way to say awq or smoothquant.")] = None,
    group_size: Annotated[
        int | None, Option("--group-size", "--w-group-size", help="32, 64 or 128. [default: the largest that fits]")
    ] = None,
    no_compensation: Annotated[
        bool | None, Option("--no-compensation/--compensation", help="Round weights without GPTQ's correction.")
    ] = None,
    quant_head: Annotated[bool | None, Option(help="Quantise the output head too.")] = None,
    refine: Annotated[
        bool | None, Option(help="After GPTQ, round again for the model's predictions. Closer, and slower to compile.")
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        Option(metavar="PATTERN", help="Linears to leave in float, such as layers.0.down or 'layers.2[89]'. Repeats."),
    ] = None,
    dtype: Annotated[
        str | None, Option(metavar="|".join(DTYPES), help="The activations' type. [default: auto]")
    ] = None,
    act_bits: Annotated[
        int | None, Option(metavar="16|8", help="What 4-bit weights multiply in steps of many rows. [default: 16]")
    ] = None,
    arch: Annotated[
        list[str] | None, Option(metavar="A", help="Such as sm_86 or Ascend910B4. Repeats. [default: this machine's]")
    ] = None,
    no_plugins: Annotated[
        bool | None, Option("--no-plugins/--plugins", help="For tensorrt: standard layers, weights inside.")
    ] = None,
    tune: Annotated[bool | None, Option(help="Time GEMM configs on this machine's GPU, and keep the fastest.")] = None,
    session_len: Annotated[
        int | None, Option(help="The most tokens in a prompt and its answer. [default: the model's]")
    ] = None,
    calib: Annotated[
        Path | None,
        Option(
            "--calib",
            "--calib-dataset",
            help="Text, JSON Lines or a data set to calibrate on. [default: a built-in mix]",
        ),
    ] = None,
    calib_samples: Annotated[int | None, Option(help=f"Calibration windows. [default: {CALIBRATION_SAMPLES}]")] = None,
    calib_seqlen: Annotated[int | None, Option(help=f"Tokens in each. [default: {CALIBRATION_SEQLEN}]")] = None,
    random_weights: Annotated[bool | None, Option(help="Needs only config.json; for timing and sizing.")] = None,
    text_only: Annotated[bool | None, Option(help="Compile only the decoder of a multimodal checkpoint.")] = None,
    hf_overrides: Annotated[str | None, Option(metavar="JSON", help="Values that replace config.json's.")] = None,
) -> None:
    """Declares the flags that `CompilingCommand` adds."""


class CompilingCommand(TyperCommand):
    """A command that may compile a model, and so takes the flags of `compile` beside its own."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        shared = typer.Typer(add_completion=False)
        shared.command()(_compile_flags)
        self._shared = typer.main.get_command(shared).params
        self.params += self._shared

    def invoke(self, ctx: Any) -> Any:
        shared = {flag.name: ctx.params.pop(flag.name) for flag in self._shared}
        ctx.obj = shared | {name: ctx.params[name] for name in _PLAN_CHOICES}
        return super().invoke(ctx)


def compile_flags(context: typer.Context) -> dict[str, Any]:
    """The compile flags that a `CompilingCommand` was given. One that was left out is None."""
    return {name: None if value == () else value for name, value in context.obj.items()}
