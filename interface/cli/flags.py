"""Arguments and flags that several commands take."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from lmkiln.options import CALIBRATION_SAMPLES, CALIBRATION_SEQLEN, DTYPES, QUANTISATIONS, CompileOptions


def folder(given: str) -> Path:
    """Parses an argument that names an artifact."""
    from lmkiln.artifacts.hub import locate_artifact

    return locate_artifact(given)


ArtifactPath = Annotated[Path, Argument(parser=folder, help="An artifact's folder, or owner/name on the hub.")]
ArtifactOrModel = Annotated[str, Argument(help="An artifact, or a model to compile into the cache first.")]
Target = Annotated[str, Option(help="The plan to run: auto, cuda, tensorrt, ascend or onnx.")]
Tp = Annotated[int | None, Option(help="The plan's tensor-parallel degree.")]
KvBits = Annotated[int | None, Option(help="The plan's KV cache precision: 16, 8 or 4.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]

# Each command spells the other three, which choose plans: they repeat in `compile`, and not where one plan is run.
_PLAN_CHOICES = ("target", "tp", "kv_bits")
_COMPILE_FLAGS: dict[str, Any] = {
    "revision": Annotated[str | None, Option(help="A branch, tag or commit of a model on the hub.")],
    "quant": Annotated[str | None, Option(metavar="|".join(QUANTISATIONS), help="For the weights. [default: none]")],
    "w_bits": Annotated[int | None, Option(metavar="4|8", help="LMDeploy's way to say awq or smoothquant.")],
    "group_size": Annotated[
        int | None, Option("--group-size", "--w-group-size", help="32, 64 or 128. [default: the largest that fits]")
    ],
    "no_compensation": Annotated[
        bool | None, Option("--no-compensation/--compensation", help="Round weights without GPTQ's correction.")
    ],
    "quant_head": Annotated[bool | None, Option(help="Quantise the output head too.")],
    "dtype": Annotated[str | None, Option(metavar="|".join(DTYPES), help="The activations' type. [default: auto]")],
    "arch": Annotated[
        list[str] | None, Option(metavar="A", help="Such as sm_86 or Ascend910B4. Repeats. [default: this machine's]")
    ],
    "no_plugins": Annotated[
        bool | None, Option("--no-plugins/--plugins", help="For tensorrt: standard layers, weights inside.")
    ],
    "tune": Annotated[
        bool | None, Option(help="Time the linears' tilings on this machine's GPU, and keep the fastest.")
    ],
    "session_len": Annotated[
        int | None, Option(help="The most tokens in a prompt and its answer. [default: the model's]")
    ],
    "calib": Annotated[
        Path | None,
        Option(
            "--calib",
            "--calib-dataset",
            help="Text, JSON Lines or a data set to calibrate on. [default: a built-in mix]",
        ),
    ],
    "calib_samples": Annotated[int | None, Option(help=f"Calibration windows. [default: {CALIBRATION_SAMPLES}]")],
    "calib_seqlen": Annotated[int | None, Option(help=f"Tokens in each. [default: {CALIBRATION_SEQLEN}]")],
    "random_weights": Annotated[bool | None, Option(help="Needs only config.json; for timing and sizing.")],
    "text_only": Annotated[bool | None, Option(help="Compile only the decoder of a multimodal checkpoint.")],
}


def with_compile_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of `compile`, in its first parameter: settled as `options`, or as given in `flags`."""
    first, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        flags = {name: given.pop(name) for name in _COMPILE_FLAGS} | {name: given[name] for name in _PLAN_CHOICES}
        command(CompileOptions.of(**flags) if first.name == "options" else flags, **given)

    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in _COMPILE_FLAGS.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in [*own, *added]}
    return wrapper
