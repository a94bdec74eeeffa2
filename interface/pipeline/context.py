"""The state that the stages of a compile share."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from lmkiln.artifacts.manifest import Manifest
from lmkiln.artifacts.probes import Probe
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.calibration_data import corpus
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.pipeline.head_start import HeadStart
from lmkiln.runtime.text.tokenizer import Tokenizer
from lmkiln.source import within_vocabulary


class Stage(NamedTuple):
    label: str
    run: Callable[[Progress], None]
    cost: float  # paces the progress bar, in tokens through the model on a CPU. A stage of no cost is left out


class BuildContext(NamedTuple):
    output: Path
    writer: ArtifactWriter
    scratch: Path
    device: torch.device
    head_start: HeadStart


@dataclass
class BuildState:
    """The artifact so far: its graphs, tokenizer, manifest and probes."""

    graph: ir.Graph
    tower: ir.Graph | None
    tokenizer: Tokenizer | None
    manifest: Manifest  # as far as it is known
    probes: dict[int, list[Probe]] = field(default_factory=dict)  # by KV bits
    draft: ir.Graph | None = None

    def update_manifest(self, **fields: Any) -> None:
        self.manifest = dataclasses.replace(self.manifest, **fields)

    def sequences(self, lengths: Sequence[int]) -> list[list[int]]:
        vocabulary, context = self.manifest.dimensions.vocabulary, self.manifest.dimensions.context
        sequences = corpus.probe_sequences(self.tokenizer, vocabulary, [min(length, context) for length in lengths])
        return within_vocabulary(sequences, vocabulary)
