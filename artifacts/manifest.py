"""`manifest.json`: what an artifact is, and a checksum of everything else in it."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lmkiln.artifacts.perplexity import Perplexity
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.probes import Deviation

MANIFEST_FILE = "manifest.json"
FORMAT = "lmkiln"
FORMAT_VERSION = 2  # `migration.py` reads the earlier one
MTP = "the checkpoint's MTP layer"  # as the setting `draft`, which otherwise names a model
STARVED_BELOW = 64  # calibration tokens, which say too little about an expert's inputs

_PRECISIONS = {"awq": "W4A16 in groups of {group_size}", "smoothquant": "W8A8", "fp8": "FP8"}
_NOTABLE_KL = 0.02  # nats per token; more than W8A8 costs, and a fifth of what W4A16 does


class Verdict(NamedTuple):
    """What a KL of up to `limit` is called, and what it means."""

    limit: float
    word: str
    meaning: str


_VERDICTS = (
    Verdict(_NOTABLE_KL, "excellent", "That is as close as 8-bit weights come."),
    Verdict(0.12, "good", "That is as close as well-calibrated 4-bit weights come."),
    Verdict(0.25, "fair", "Answers will often differ, so try it on your own task."),  # `verify` fails 4 bits past this
    Verdict(math.inf, "poor", "Expect worse answers. Use more bits, or keep some linears in float."),
)


@dataclass(frozen=True)
class Source:
    name: str  # the hub name, or the folder's last component
    revision: str | None
    family: str
    random_weights: bool
    dtype: str | None = None  # the checkpoint's, which `--dtype auto` goes by


@dataclass(frozen=True)
class Dimensions:
    parameters: int
    layers: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Quality:
    """A model against itself before some rounding, on text that it was not calibrated on."""

    kl: float  # nats per token
    top1_agreement: float
    tokens: int

    @property
    def verdict(self) -> Verdict:
        return next(verdict for verdict in _VERDICTS if self.kl <= verdict.limit)


@dataclass(frozen=True)
class Comparison:
    """Whether the compile held a part of the model to transformers. A part that differed would have stopped it."""

    part: str  # "decoder" or "tower"
    ran: bool
    reason: str = ""  # why not

    def __str__(self) -> str:
        if self.ran:
            return f"the {self.part} matched transformers, layer by layer"
        return f"the {self.part} is NOT known to match transformers, because {self.reason}"


_UNRECORDED = Comparison("decoder", ran=False, reason="the release that compiled it kept no record")


@dataclass(frozen=True)
class LinearReport:
    """What calibration found of one linear."""

    name: str
    error: float  # that the rounded weights put in its output, over the size of that output; both root mean square
    peak: float  # the largest value in its input, or in the residual stream that it adds to
    experts: int = 0  # that it stacks, if it is a mixture's
    starved: int = 0  # those of them that were sent fewer than `STARVED_BELOW` tokens


@dataclass(frozen=True)
class PlanEntry:
    key: PlanKey
    ops: dict[str, int]
    probe_tolerance: Deviation
    built_with: dict[str, str]
    inputs: str = ""  # a digest of the tools and settings that built it
    requires: tuple[str, ...] = ()  # the features that a runtime must have; one that lacks any passes over the plan


@dataclass(frozen=True)
class FileEntry:
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The artifact's index: its source, settings, measured quality, plans and files."""

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    source: Source
    dimensions: Dimensions
    settings: dict[str, Any]
    versions: dict[str, str]
    inputs: str = ""  # a digest of all that the weights were made from
    comparisons: tuple[Comparison, ...] = (_UNRECORDED,)
    perplexity: Perplexity | None = None  # of the stored weights, if they are real and have a tokenizer
    quality: Quality | None  # the quantised weights against the float ones
    kv_quality: dict[str, Quality] = field(default_factory=dict)  # by bits, against a 16-bit cache
    act_quality: Quality | None = None  # `--act-bits 8` against 16-bit activations, were every step of many rows
    linears: tuple[LinearReport, ...] = ()
    plans: tuple[PlanEntry, ...]
    files: dict[str, FileEntry]

    def describe_weights(self) -> str:
        settings = self.settings
        kept = settings.get("imported") and f"as in the checkpoint, {settings['imported']}"
        if settings["quant"] == "none":
            return kept or "float"
        awq = settings["quant"] == "awq"
        text = _PRECISIONS[settings["quant"]].format(**settings)
        if settings.get("quant_head"):
            text = f"{kept}; the head in {text}" if kept else f"{text}, the head too"
        if calibration := settings["calibration"]:
            method = ("AWQ" if awq else "SmoothQuant") + (" and GPTQ" if settings.get("compensation") else "")
            method += ", refined," if settings.get("refined") else ""
            text += f", by {method} on {calibration['tokens']:,} tokens of {calibration['text']}"
        return text

    def kv_warning(self, bits: int) -> str | None:
        """What to tell whoever plans or loads a cache of that precision, if it costs this model much."""
        quality = self.kv_quality.get(str(bits))
        if quality is None or quality.kl <= _NOTABLE_KL:
            return None
        return (
            f"With --kv-bits {bits}, this model's likeliest token changes {1 - quality.top1_agreement:.0%} of the time "
            f"(KL {quality.kl:.3f} from a 16-bit cache). Use --kv-bits {2 * bits} if the memory allows."
        )

    def act_warning(self, bits: int) -> str | None:
        """The same for the activations of 4-bit linears."""
        quality = self.act_quality
        if bits == 16 or quality is None or quality.kl <= _NOTABLE_KL:
            return None
        return (
            f"With --act-bits 8, this model's likeliest token changes {1 - quality.top1_agreement:.0%} of the time "
            f"(KL {quality.kl:.3f} from 16-bit activations). Compile without it, unless the speed is worth that."
        )
