"""The settings of a compile, checked before any work starts. This module stays light, for the CLI's sake."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lmkiln.errors import UsageError

QUANTISATIONS = ("none", "awq", "smoothquant", "fp8")
DTYPES = ("auto", "float16", "bfloat16", "float32")
CALIBRATION_SAMPLES = 32
CALIBRATION_SEQLEN = 512
_CALIBRATED = ("awq", "smoothquant")
# The settings of a quantiser, and the values of `quant` that each has an effect with.
QUANTISER_SETTINGS = {
    **dict.fromkeys(("group_size", "refine"), ("awq",)),
    **dict.fromkeys(("quant_head", "keep_float"), (*_CALIBRATED, "fp8")),
    **dict.fromkeys(("no_compensation", "calib", "calib_samples", "calib_seqlen"), _CALIBRATED),
}
# These are fixed once an artifact exists. The others choose its plans.
WEIGHT_SETTINGS = (
    "quant",
    *QUANTISER_SETTINGS,
    "session_len",
    "random_weights",
    "text_only",
    "hf_overrides",
    "adapter",
    "draft",
)

_QUANT_OF_BITS = {4: "awq", 8: "smoothquant"}


@dataclass(frozen=True)
class CompileOptions:
    """Each field is a flag of `lmkiln compile`. None and () stand for the default."""

    revision: str | None = None
    quant: str = "none"
    group_size: int | None = None
    no_compensation: bool = False
    quant_head: bool = False
    dtype: str = "auto"
    target: tuple[str, ...] = ()
    arch: tuple[str, ...] = ()
    tp: tuple[int, ...] = ()
    kv_bits: tuple[int, ...] = ()
    act_bits: int | None = None
    no_plugins: bool = False
    tune: bool = False
    session_len: int | None = None
    calib: Path | None = None
    calib_samples: int | None = None
    calib_seqlen: int | None = None
    random_weights: bool = False
    text_only: bool = False
    hf_overrides: dict[str, Any] | None = None
    force: bool = False
    # A setting with no repr enters a digest only when it is given, so adding one renames no cached artifact.
    keep_float: tuple[str, ...] = field(default=(), repr=False)
    refine: bool = field(default=False, repr=False)
    adapter: str | None = field(default=None, repr=False)
    lora_rank: int | None = field(default=None, repr=False)
    draft: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name, choices in (("quant", QUANTISATIONS), ("dtype", DTYPES)):
            if getattr(self, name) not in choices:
                raise UsageError(
                    f"There is no {_flag(name)} {getattr(self, name)!r}. Choose from: {', '.join(choices)}."
                )
        for name in ("group_size", "session_len", "calib_samples", "calib_seqlen", "lora_rank"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise UsageError(f"{_flag(name)} must be a positive integer, not {value!r}.")
        if self.group_size not in (None, 32, 64, 128):
            raise UsageError(f"--group-size must be 32, 64 or 128, not {self.group_size}.")
        if self.act_bits is not None and (type(self.act_bits) is not int or self.act_bits not in (16, 8)):
            raise UsageError(f"--act-bits must be 16 or 8, not {self.act_bits!r}.")
        if not all(isinstance(pattern, str) and pattern for pattern in self.keep_float):
            raise UsageError(f"--keep-float takes patterns such as layers.0.down, not {list(self.keep_float)}.")
        for name, what in (("adapter", "an adapter"), ("draft", "a model")):
            if getattr(self, name) == "":
                raise UsageError(f"{_flag(name)} must name a folder, or {what} on the hub.")
        if self.random_weights:
            self.refuse(("adapter", "refine"), "With --random-weights there is nothing to tune")
        if self.refine:
            self.refuse(("no_compensation",), "--refine builds on GPTQ's compensation")
        for name, methods in QUANTISER_SETTINGS.items():
            if getattr(self, name) and self.quant not in methods:
                raise UsageError(f"{_flag(name)} has no effect without --quant {' or --quant '.join(methods)}.")

    @property
    def calibrates(self) -> bool:
        return self.quant in _CALIBRATED and not self.random_weights

    def refuse(self, names: Iterable[str], reason: str) -> None:
        """Raises if any of those settings is not at its default."""
        if given := [_flag(name) for name in names if getattr(self, name) != getattr(CompileOptions, name)]:
            raise UsageError(f"{reason}. Leave out {', '.join(given)}.")

    @classmethod
    def of(cls, w_bits: int | None = None, **given: Any) -> "CompileOptions":
        """Builds options from keywords, where None is the default.

        A flag that repeats takes one value too, and `w_bits` is another way to say `quant`.
        """
        given = {name: value for name, value in given.items() if value is not None}
        if w_bits is not None:
            if w_bits not in _QUANT_OF_BITS:
                raise UsageError(f"--w-bits must be 4 or 8, not {w_bits}.")
            if given.get("quant", "none") not in ("none", _QUANT_OF_BITS[w_bits]):
                raise UsageError(f"--w-bits {w_bits} means --quant {_QUANT_OF_BITS[w_bits]}, not {given['quant']}.")
            given["quant"] = _QUANT_OF_BITS[w_bits]
        for name in ("target", "arch", "tp", "kv_bits", "keep_float"):
            value = given.get(name)
            given[name] = tuple(value) if isinstance(value, list | tuple) else () if value is None else (value,)
        if given.get("calib") is not None:
            given["calib"] = Path(given["calib"])
        for name in given.keys() & {"adapter", "draft"}:
            given[name] = os.fspath(given[name])
        if "hf_overrides" in given:
            given["hf_overrides"] = _overrides(given["hf_overrides"]) or None
        return cls(**given)


def _overrides(given: Any) -> dict[str, Any]:
    """From an object or its JSON. The keys are sorted, so that their order changes no digest."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
        overrides = json.loads(json.dumps(value, sort_keys=True, allow_nan=False))
    except (ValueError, TypeError, RecursionError) as error:
        raise UsageError(f"--hf-overrides is not valid JSON: {error}.") from error
    if not isinstance(overrides, dict):
        raise UsageError(f'--hf-overrides must be an object, like {{"rope_theta": 1e6}}, not {given!r:.60}.')
    return overrides


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
