"""Compile settings from a TOML file, which flags override. This module stays light, for the CLI's sake."""

import difflib
import json
import os
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from lmkiln.errors import UsageError
from lmkiln.options import QUANTISER_SETTINGS, CompileOptions

_KINDS = {"model": Path, "output": Path, **typing.get_type_hints(CompileOptions)}


@dataclass(frozen=True)
class CompileRequest:
    """A model, an output folder and options, from flags and a settings file together."""

    model: str
    output: Path
    options: CompileOptions

    @classmethod
    def of(cls, config: str | os.PathLike[str] | None, **flags: Any) -> "CompileRequest":
        """A flag of None was not given."""
        given = {name: value for name, value in flags.items() if value is not None}
        settings = _surviving(read_settings(Path(config)), given) | given if config is not None else given
        if not settings.get("model"):
            raise UsageError("Name a model to compile, or a --config file that sets `model`.")
        model, output = os.fspath(settings.pop("model")), settings.pop("output", None)
        if model.endswith(".toml") and Path(model).is_file():
            raise UsageError(f"{model} is no model. For a file of settings, write --config {model}.")
        options = CompileOptions.of(**settings)
        if output is None and not Path(model, "manifest.json").expanduser().is_file():
            raise UsageError(
                "Name an output folder with -o. It is optional only when adding plans to a local artifact."
            )
        return cls(model, Path(model if output is None else output).expanduser(), options)


def read_settings(file: Path) -> dict[str, Any]:
    """Reads and validates the file. Its keys are `compile`'s flags, and its paths are relative to its own folder."""
    try:
        content = file.read_bytes()
        table = tomllib.loads(content.decode(json.detect_encoding(content)))
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not UTF-8 text.") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{file} is not valid TOML: {error}.") from error

    settings: dict[str, Any] = {}
    for key, value in table.items():
        if (name := key.replace("-", "_")) not in _KINDS:
            raise UsageError(f"{file} has no setting {key!r}. {_hint(key, value)}")
        if name in settings:
            raise UsageError(f"{file} sets {key} twice.")
        settings[name] = _checked(file, key, value, _KINDS[name])
    if "output" in settings:
        settings["output"] = file.parent / Path(settings["output"]).expanduser()
    for name in settings.keys() & {"model", "calib", "adapter", "draft"}:  # what is not on disk may be on the hub
        written = Path(settings[name]).expanduser()
        if (file.parent / written).exists() or written.exists():
            settings[name] = file.parent / written
    return settings


def _checked(file: Path, key: str, value: Any, kind: Any) -> Any:
    from pydantic import Field, TypeAdapter, ValidationError

    if key.replace("-", "_") == "hf_overrides":  # a table, or JSON in quotes
        return CompileOptions.of(hf_overrides=value).hf_overrides
    repeats, element = typing.get_origin(kind) is tuple, (typing.get_args(kind) or [kind])[0]
    text = Annotated[str, Field(min_length=1)], "text in quotes"
    written: Any
    written, wanted = {int: (int, "a whole number"), bool: (bool, "true or false")}.get(element, text)
    if repeats:
        written, wanted = written | Annotated[list[written], Field(min_length=1)], f"{wanted}, or a list of such"
    try:
        return TypeAdapter(written).validate_python(value, strict=True)
    except ValidationError as error:
        raise UsageError(f"In {file}, {key} must be {wanted}, not {json.dumps(value, default=str)}.") from error


def _hint(key: str, value: Any) -> str:
    names = [name.replace("_", "-") for name in _KINDS]
    close = difflib.get_close_matches(key.strip().lower().replace("_", "-"), names, n=1)
    if isinstance(value, dict) and close != ["hf-overrides"]:
        return f"Settings stand at the top, under no [{key}]."
    return f"Did you mean {close[0]!r}?" if close else f"The settings are: {', '.join(names)}."


def _surviving(settings: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves out the file's settings that only served one that a flag replaces."""
    dropped = set()
    if "model" in given and os.fspath(given["model"]) != os.fspath(settings.get("model", given["model"])):
        dropped.add("revision")
    chosen = CompileOptions.of(**{name: given[name] for name in ("quant", "w_bits", "target") if name in given})
    if given.keys() & {"quant", "w_bits"}:
        dropped |= {"quant", *(name for name, methods in QUANTISER_SETTINGS.items() if chosen.quant not in methods)}
        dropped |= set() if chosen.quant == "awq" else {"act_bits"}
    for flag, excluded in (("no_compensation", "refine"), ("refine", "no_compensation")):
        dropped |= {excluded} if given.get(flag) else set()
    if chosen.target:
        takes_gpus = bool({"auto", "cuda", "tensorrt"} & {*chosen.target})
        takes_npus = bool({"auto", "ascend"} & {*chosen.target})
        listed = CompileOptions.of(arch=settings.get("arch")).arch
        settings = settings | {"arch": [a for a in listed if (takes_npus if a.startswith("Ascend") else takes_gpus)]}
        dropped |= set() if takes_gpus else {"tune", "act_bits"}
        dropped |= set() if "tensorrt" in chosen.target else {"no_plugins"}
    return {name: value for name, value in settings.items() if name not in dropped}
