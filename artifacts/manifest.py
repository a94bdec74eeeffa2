"""`manifest.json`: what an artifact is, and a checksum of everything else in it."""

from dataclasses import dataclass
from typing import Any

from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.probes import Deviation

MANIFEST_FILE = "manifest.json"
FORMAT = "lmkiln"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Source:
    name: str  # the hub name, or the folder's last component
    revision: str | None
    family: str
    random_weights: bool


@dataclass(frozen=True)
class Dimensions:
    parameters: int
    layers: int
    vocabulary: int
    context: int


@dataclass(frozen=True)
class Quality:
    """The quantised model against the float one, on text that it was not calibrated on."""

    kl: float  # nats per token
    top1_agreement: float
    tokens: int


@dataclass(frozen=True)
class PlanEntry:
    key: PlanKey
    ops: dict[str, int]
    probe_tolerance: Deviation
    built_with: dict[str, str]


@dataclass(frozen=True)
class FileEntry:
    size: int
    sha256: str


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    source: Source
    dimensions: Dimensions
    settings: dict[str, Any]
    versions: dict[str, str]
    quality: Quality | None
    plans: tuple[PlanEntry, ...]
    files: dict[str, FileEntry]
