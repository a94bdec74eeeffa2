"""`lmkiln compile`, and the compile that `run` and `serve` make of a model."""

import dataclasses
import logging
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from lmkiln.cli import terminal
from lmkiln.cli.flags import compile_flags
from lmkiln.errors import UsageError
from lmkiln.options import WEIGHT_SETTINGS, CompileOptions
from lmkiln.settings_file import CompileRequest

log = logging.getLogger(__name__)


def _allow_a_value(context: Context, given: bool) -> bool:
    """Accepts True or False after the flag, as LMDeploy 0.5 required. Its later releases take no value."""
    context.allow_extra_args = given
    return given


def compile(
    context: Context,
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="A hub name or a folder. An artifact is given more plans.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(
            "--output", "-o", "--work-dir", metavar="DIR", help="The artifact to write. [default: MODEL, if it is one]"
        ),
    ] = None,
    config: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file of these settings. Flags override it.")
    ] = None,
    force: Annotated[bool | None, Option("--force", help="Build even what is up to date.")] = None,
    target: Annotated[
        list[str] | None, Option(metavar="T", help="auto, cuda, tensorrt, ascend or onnx. Repeats. [default: auto]")
    ] = None,
    tp: Annotated[list[int] | None, Option(metavar="N", help="Tensor-parallel degree. Repeats. [default: 1]")] = None,
    kv_bits: Annotated[
        list[int] | None,
        Option(metavar="16|8|4", help="KV cache precision. Repeats. [default: all that the target has]"),
    ] = None,
    search_scale: Annotated[
        bool, Option("--search-scale", callback=_allow_a_value, help="LMDeploy's. Scales are always searched.")
    ] = False,
    batch_size: Annotated[int | None, Option(hidden=True)] = None,  # LMDeploy's too
) -> None:
    """Compile a model into an artifact, or add plans to one."""
    if (extra := " ".join(context.args)).lower() not in ("", "true", "false"):
        raise UsageError(f"`compile` takes one model, and has no place for {extra!r}.")
    if search_scale:
        log.warning("--search-scale has no effect: calibration always searches for its scales.")
    if batch_size is not None:
        log.warning("--batch-size has no effect: calibration chooses its own batches.")
    request = CompileRequest.of(config, model=model, output=output, force=force, **compile_flags(context))
    if summary := _compile(request.model, request.output, request.options):
        print(summary)


def artifact_for(model: str, options: CompileOptions, adapters: Mapping[str, Path] | None = None) -> Path:
    """`model` itself if it is an artifact, and otherwise its compile in the cache, with room for those adapters."""
    from lmkiln.artifacts.hub import find_artifact
    from lmkiln.artifacts.reader import is_artifact

    if artifact := find_artifact(model, options.revision):
        fixed = (*WEIGHT_SETTINGS, "dtype", "act_bits", "lora_rank", "arch", "no_plugins", "tune")
        options.refuse(fixed, f"{model} is already compiled")
        return artifact

    from lmkiln.passes.quantise.distributed import init_distributed
    from lmkiln.pipeline.digests import cache_folder
    from lmkiln.runtime.registry import require_runnable

    for target in options.target:
        require_runnable(target)
    options = dataclasses.replace(options, kv_bits=options.kv_bits or (16,))  # only one plan will be run
    if adapters and not options.lora_rank:
        from lmkiln.artifacts.adapters import Adapter

        options = dataclasses.replace(options, lora_rank=max(Adapter.read(path).rank for path in adapters.values()))
    folder = cache_folder(model, options)
    with init_distributed(str(folder)) as ranks:  # under torchrun, all compile or none does
        lacking = ranks.all_reduce_int(not is_artifact(folder))
    if lacking and (summary := _compile(model, folder, options, shared=True)):
        print(summary, file=sys.stderr)
    if not is_artifact(folder):
        raise UsageError(f"Rank 0's cache is not this machine's. Run `lmkiln compile {model}`, and copy the artifact.")
    return folder


def _compile(model: str, output: Path, options: CompileOptions, shared: bool = False) -> str | None:
    """Compiles with a progress bar. Returns the summary, in the one process that wrote the artifact."""
    from lmkiln.artifacts.reader import Artifact
    from lmkiln.pipeline.stages import compile_model
    from lmkiln.reports import summary

    if Path.cwd().is_relative_to(output.resolve()):  # a shell would be left in the old one, and see no files
        output = output.resolve()
        log.warning("This replaces the working folder. To see the new one afterwards, run `cd %s`.", output)
    with terminal.progress_bar() as report:
        wrote = compile_model(model, output, options, report, shared)
    return summary.as_text(Artifact(output), with_ops=False) if wrote else None
