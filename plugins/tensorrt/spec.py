"""All that a plugin knows, as the one field that it serialises into its engine."""

import json
from dataclasses import dataclass

from lmkiln.artifacts import records
from lmkiln.errors import CheckError
from lmkiln.plugins.launches import Routine

NAMESPACE = "lmkiln"
PLUGIN_VERSION = "1"
FIELD = "spec"
SPEC_VERSION = 1

W4A16_LINEAR = "W4A16Linear"
W4A16_SWIGLU = "W4A16SwiGLU"
PAGED_ATTENTION = "RotaryPagedAttention"
PLUGIN_NAMES = (W4A16_LINEAR, W4A16_SWIGLU, PAGED_ATTENTION)


@dataclass(frozen=True)
class KernelIndex:
    """Lies beside an engine, so that its plugins' kernels can be loaded before it runs."""

    name: str  # a digest of the cubins
    routines: tuple[Routine, ...]


@dataclass(frozen=True, kw_only=True)
class PluginSpec:
    version: int = SPEC_VERSION
    routine: Routine
    kernels: str  # its `KernelIndex`'s name
    input_types: tuple[str, ...]  # TensorRT's names; the outputs have the first input's
    in_place: int | None = None  # the input that it writes to, which TensorRT sees as one more, aliased output

    def encode(self) -> bytes:
        return records.encode(self)

    @classmethod
    def decode(cls, content: bytes) -> "PluginSpec":
        content = content.rstrip(b"\0")
        if (version := json.loads(content).get("version")) != SPEC_VERSION:
            raise CheckError(f"The engine's plugins have version {version}; this lmkiln reads {SPEC_VERSION}.")
        return records.decode(cls, content, "A plugin's field")
