"""The checks of `lmkiln verify`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.writer import TOWER_GRAPH_FILE
from lmkiln.calibration_data import corpus
from lmkiln.compiler.ir.graph import shape_of
from lmkiln.compiler.ir.stored import stored_graph
from lmkiln.errors import CheckError, UsageError
from lmkiln.runtime.engine import Engine
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.loader import load_model, read_text_parts
from lmkiln.source import SourceModel
from lmkiln.verify import comparison
from lmkiln.verify.comparison import Bounds, Figures
from lmkiln.verify.hf_model import NoReference
from lmkiln.verify.hf_reference import DecoderReference, LayerErrors, first_divergence, token_differences
from lmkiln.verify.hf_tower import tower_errors
from lmkiln.verify.perplexity import measure_perplexity

_WINDOWS, _WINDOW_LENGTH = 16, 512
_SHORTEST = 3  # tokens that give a position to both prefill and decode
_LIMITS = Limits(cache_share=0.5, context=_WINDOW_LENGTH + 1)  # the reference needs memory too


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str
    figures: Figures | None = None
    limits: Bounds | None = None


def run_checks(
    folder: Path,
    choice: Mapping[str, Any],
    against: str | None,
    text: Path | None,
    limits: Mapping[str, float],
    max_perplexity: float | None = None,
) -> Iterator[Check]:
    """Yields each check's result. `choice` filters plans by their keys' fields, and `limits` overrides `Bounds`."""
    artifact = Artifact(folder)
    try:
        artifact.check_files()
    except CheckError as error:
        yield Check("files", "failed", str(error))
        return
    yield Check("files", "passed", f"{len(artifact.manifest.files)} checksums match")
    for compared in artifact.manifest.comparisons:
        yield Check("source", "passed" if compared.ran else "skipped", str(compared))
    yield _perplexity(artifact, max_perplexity)

    try:
        source = _Against(artifact, against, text) if against else None
        probes = []
        for check in _replay(artifact, choice):
            probes.append(check)
            yield check
        if source and not any(check.status == "failed" for check in probes):
            yield from source.tokens()
            yield from source.predictions(choice if any(c.status == "passed" for c in probes) else None, limits)
    except NoReference as reason:
        raise UsageError(f"Cannot compare with {against}, because {reason}.") from reason


def _perplexity(artifact: Artifact, limit: float | None) -> Check:
    """As the compile measured it, or measured now for an artifact of an earlier release."""
    manifest, (_, tokenizer) = artifact.manifest, read_text_parts(artifact)
    if manifest.source.random_weights or tokenizer is None:
        return Check("language", "skipped", "its weights are random" if tokenizer else "it has no tokenizer")
    perplexity = manifest.perplexity or measure_perplexity(stored_graph(artifact), tokenizer, _device())
    fault = perplexity.fault(limit)
    return Check("language", "failed" if fault else "passed", fault or str(perplexity))


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _replay(artifact: Artifact, choice: Mapping[str, Any]) -> Iterator[Check]:
    """Replays each plan's probes.

    Of plans that differ only in architecture, it takes the one that a load would pick.
    """
    keys = [plan.key for plan in artifact.manifest.plans]
    keys = [key for key in keys if all(getattr(key, name) == value for name, value in choice.items())]
    if not keys:
        load_model(artifact.folder, **choice)  # says what plans there are
    for target, tp, kv_bits in dict.fromkeys((key.target, key.tp, key.kv_bits) for key in keys):
        alike = [key for key in keys if (key.target, key.tp, key.kv_bits) == (target, tp, kv_bits)]
        try:
            ran = _run_probes(artifact.folder, target, tp, kv_bits)
        except (CheckError, UsageError) as error:
            if isinstance(error, UsageError) and target == choice.get("target"):
                raise  # a gate that names its target must not pass without it
            yield Check("probes", "failed" if isinstance(error, CheckError) else "skipped", str(error))
            continue
        yield Check("probes", "passed", str(ran))
        for key in alike:
            if key != ran:
                yield Check("probes", "skipped", f"{key}: this machine takes {ran}")


def _run_probes(folder: Path, target: str, tp: int, kv_bits: int) -> PlanKey:
    with contextlib.closing(load_model(folder, target, tp, kv_bits, _LIMITS)) as model:
        return model.executor.key


def _divergence(name: str, errors: LayerErrors, bits: int) -> Check:
    if first := first_divergence(errors, bits):
        return Check(name, "failed", f"{first} is the first to diverge, by {errors[first]:.2g} of its size")
    worst = max(errors, key=errors.__getitem__)
    return Check(name, "passed", f"none diverges; {worst} is off the most, by {errors[worst]:.2g} of its size")


class _Against:
    def __init__(self, artifact: Artifact, model: str, text: Path | None) -> None:
        self.artifact, self.graph = artifact, stored_graph(artifact)
        dimensions = artifact.manifest.dimensions
        _, self.tokenizer = read_text_parts(artifact)
        self.sequences = [ids for ids in self._sequences(text) if len(ids) >= _SHORTEST]
        if not self.sequences:
            raise UsageError(f"A comparison needs a context of {_SHORTEST} tokens or more.")

        made_from = artifact.manifest.source
        pinned = made_from.revision if model == made_from.name and not Path(model).exists() else None
        overrides = artifact.manifest.settings.get("hf_overrides")
        text_only = TOWER_GRAPH_FILE not in artifact.manifest.files
        self.source = source = SourceModel.open(model, pinned, dimensions.context, text_only, overrides)
        self.folder, self.reference = source.folder, DecoderReference(source, _device())
        shape = (dimensions.layers, dimensions.vocabulary, shape_of(self.graph[0].outputs[0])[1])
        if self.reference.shape != shape:
            raise UsageError(
                f"{artifact.folder} was not made from {model}: their layers, vocabularies and widths are {shape} and "
                f"{self.reference.shape}."
            )

    def tokens(self) -> Iterator[Check]:
        try:
            if self.tokenizer is None:
                raise NoReference("the artifact has no tokenizer")
            for kind, difference in token_differences(self.folder.path, self.tokenizer).items():
                yield Check("tokens", "failed" if difference else "passed", f"{kind}: {difference or 'the same ids'}")
        except NoReference as reason:
            yield Check("tokens", "skipped", str(reason))

    def predictions(self, choice: Mapping[str, Any] | None, limits: Mapping[str, float]) -> Iterator[Check]:
        """Compares logits with transformers'.

        With no `choice` of plan, the reference evaluator runs the stored graph.
        """
        bits = weight_bits = comparison.weight_bits(self.graph)
        if choice is None:
            runner, predict = "the stored graph", functools.partial(comparison.by_evaluator, self.graph)
            phases = comparison.compare(predict, self.reference.logits, self.sequences)
            yield Check("decode", "skipped", "no plan runs on this machine")
        else:
            model = load_model(self.artifact.folder, **choice, limits=_LIMITS)
            runner, bits = str(model.executor.key), min(bits, model.executor.key.kv_bits)
            with Engine(model) as engine:
                predict = functools.partial(comparison.by_engine, engine)
                phases = comparison.compare(predict, self.reference.logits, self.sequences)

        bounds = dataclasses.replace(comparison.BOUNDS[bits], **limits)
        for phase, figures in phases.items():
            broken = " and ".join(bounds.broken_by(figures))
            detail = f"{runner}: {figures}" + (broken and f", which is past {broken}")
            yield Check(phase, "failed" if broken else "passed", detail, figures, bounds)
        yield _divergence("layers", self.reference.layer_errors(self.graph, self.sequences[0]), weight_bits)
        if self.source.vision:
            tower = stored_graph(self.artifact, TOWER_GRAPH_FILE)
            yield _divergence("tower", tower_errors(self.source, tower, _device()), bits=16)

    def _sequences(self, text: Path | None) -> list[list[int]]:
        dimensions = self.artifact.manifest.dimensions
        length = min(_WINDOW_LENGTH, dimensions.context)
        if self.tokenizer is None:
            if text:
                raise UsageError(f"{self.artifact.folder} has no tokenizer, so it cannot read --text.")
            return corpus.probe_sequences(None, dimensions.vocabulary, [length])
        if text:
            return corpus.calibration_samples(self.tokenizer, text, _WINDOWS, length)
        return corpus.evaluation_sequences(self.tokenizer, length)
