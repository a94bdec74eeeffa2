"""The quantisation stage of a compile: chooses a quantiser from the options and the checkpoint, and runs it."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch

from lmkiln.artifacts.formats.fp8_channel import Fp8Channel
from lmkiln.artifacts.manifest import LinearReport
from lmkiln.calibration_data import corpus
from lmkiln.compiler.ir.evaluator import Progress, part_of, split_into_blocks
from lmkiln.compiler.ir.graph import check, shape_of
from lmkiln.compiler.ir.linears import linears_of
from lmkiln.compiler.ir.ops.linear import Linear
from lmkiln.compiler.ir.weights import Spill
from lmkiln.errors import UsageError
from lmkiln.options import CALIBRATION_SAMPLES, CALIBRATION_SEQLEN, CompileOptions
from lmkiln.passes.quantise.awq import Awq, choose_group_size
from lmkiln.passes.quantise.base import CalibratedQuantiser, Quantiser
from lmkiln.passes.quantise.calibration import calibrate, quantised
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.passes.quantise.journal import Journal
from lmkiln.passes.quantise.keep_float import kept_in_float
from lmkiln.passes.quantise.refine import refine, refined
from lmkiln.passes.quantise.rounding import outline, round_to_nearest
from lmkiln.passes.quantise.sensitivity import carries_one_activation
from lmkiln.passes.quantise.smoothquant import SmoothQuant
from lmkiln.source import SourceModel, within_vocabulary

log = logging.getLogger(__name__)


class Quantisation:
    """One compile's quantisation. `quantiser` is None if there is nothing to quantise."""

    def __init__(
        self,
        source: SourceModel,
        graph: ir.Graph,
        options: CompileOptions,
        ranks: CalibrationGroup,
        samples: Sequence[Sequence[int]],
    ) -> None:
        self.graph, self._options, self._ranks = graph, options, ranks
        self._adapter = source.adapter.folder if source.adapter else None
        self._imported = source.config.quantisation
        if options.refine and self._imported:
            raise UsageError(f"--refine needs the float model, and this checkpoint is quantised: {self._imported}.")
        if options.refine and not carries_one_activation(split_into_blocks(graph)):
            raise UsageError(
                f"--refine cannot take this {source.config.family} model, whose layers share keys and values or take "
                "inputs of their own. Leave it out."
            )
        self.quantiser = _choose_quantiser(graph, options, float_layers=not self._imported)
        if self._imported and options.quant != "none":
            effect = "applies to the head alone" if self.quantiser else "has no effect"
            log.warning("The checkpoint is kept as it is, %s: --quant %s %s.", self._imported, options.quant, effect)
        self.samples = samples if self.quantiser else []

    def outline(self) -> ir.Graph:
        """The graph as quantisation will leave it, with blank weights."""
        return outline(self.graph, self.quantiser) if self.quantiser else self.graph

    def calibrate(self, journal: Journal, progress: Progress = lambda share: None) -> None:
        """Runs this rank's share of the calibration."""
        if isinstance(self.quantiser, CalibratedQuantiser) and self.samples:
            work, passes = (self.graph, self.quantiser, self.samples, journal, self._ranks), 1 + self._options.refine
            calibrate(*work, part_of(progress, 0, passes))
            if self._options.refine:
                refine(*work, part_of(progress, 1, passes), self._rewrites)

    @property
    def refined_tokens(self) -> int:
        """How many this rank refines on."""
        return self._options.refine * (1 + self._rewrites) * sum(map(len, self.samples)) // self._ranks.count

    @property
    def _rewrites(self) -> bool:
        """The built-in text is short. One that the user chose is what the model should fit."""
        return self._options.calib is None

    def run(self, journal: Journal, spill: Spill, progress: Progress) -> tuple[ir.Graph, list[LinearReport]]:
        assert self.quantiser is not None
        if self.samples:
            self.calibrate(journal, progress)
            graph, reports = quantised(self.graph, self.quantiser, journal)
            if self._options.refine:
                graph, reports = refined(graph, reports, journal)
        else:
            graph, reports = round_to_nearest(self.graph, self.quantiser, spill, self._ranks.device, progress), []
        check(graph, "quantisation")
        return graph, reports

    def settings(self) -> dict[str, Any]:
        options, quantiser = self._options, self.quantiser
        calibration = {
            "text": options.calib.name if options.calib else "built-in text",
            "samples": len(self.samples),
            "tokens": sum(map(len, self.samples)),
        }
        kept = [linear.name for linear in linears_of(self.graph) if quantiser and linear.name in quantiser.kept]
        adapter = self._adapter and {"name": self._adapter.name, "revision": self._adapter.revision}
        only_if_given = {"kept_in_float": kept, "adapter": adapter, "refined": options.refine}
        return {
            "imported": self._imported and str(self._imported),
            "imported_method": self._imported and self._imported.method,
            "quant": options.quant if quantiser else "none",
            "group_size": quantiser.group_size if isinstance(quantiser, Awq) else None,
            "compensation": bool(self.samples) and not options.no_compensation,
            "quant_head": quantiser is not None and quantiser.head,
            "calibration": calibration if self.samples else None,
            "hf_overrides": options.hf_overrides,
            **{name: value for name, value in only_if_given.items() if value},
        }


def count_parameters(graph: ir.Graph) -> int:
    """The float model's parameter count, so a quantised weight's scales and zero points are left out."""
    sizes = {value: math.prod(shape_of(value)) for value in graph.initializers.values()}
    for linear in linears_of(graph):
        first, *others = linear.parts
        sizes |= {first: linear.outputs * linear.inputs, **dict.fromkeys(others, 0)}
    return sum(size for value, size in sizes.items() if value.dtype != ir.DataType.INT32)


def _choose_quantiser(graph: ir.Graph, options: CompileOptions, float_layers: bool) -> Quantiser | None:
    reach: dict[str, Any] = {"layers": float_layers, "head": options.quant_head}
    nodes = list(filter(Quantiser(op=Linear(), **reach).covers, graph))
    reach["kept"] = kept_in_float(nodes, options.keep_float)
    widths = [linear.inputs for linear in linears_of(nodes) if linear.name not in reach["kept"]]
    if options.quant == "none" or not widths:
        return None
    if options.quant == "awq":
        return Awq.in_groups(
            choose_group_size(widths, options.group_size), compensate=not options.no_compensation, **reach
        )
    if options.quant == "fp8":  # its error is relative to each value, so rescaling channels would gain nothing
        return Quantiser(op=Linear(Fp8Channel(), "fp8"), **reach)
    return SmoothQuant(compensate=not options.no_compensation, **reach)


def journal_for(output: Path, identity: str = "") -> Journal:
    """The calibration journal beside `output`. With no identity it holds no blocks, and can only be removed."""
    return Journal(_journal_folder(output), identity)


def journalled_bytes(output: Path) -> int:
    return sum(path.stat().st_size for path in _journal_folder(output).rglob("*.safetensors"))


def _journal_folder(output: Path) -> Path:
    output = output.resolve()
    return output.parent / f".{output.name}.lmkiln-calibration"


def calibration_samples(source: SourceModel, options: CompileOptions, device: torch.device) -> list[list[int]]:
    if not options.calibrates or (source.config.quantisation and not options.quant_head):
        return []
    length = min(options.calib_seqlen or CALIBRATION_SEQLEN, source.decoder.context)
    count = options.calib_samples or CALIBRATION_SAMPLES
    sample_images = None
    if source.vision and options.calib:
        from lmkiln.calibration_data.multimodal import MultimodalSampler  # text models do without Pillow

        sample_images = MultimodalSampler(source, options.calib.parent, length, device)
    samples = corpus.calibration_samples(source.require_tokenizer(), options.calib, count, length, sample_images)
    return within_vocabulary(samples, source.decoder.vocabulary)
