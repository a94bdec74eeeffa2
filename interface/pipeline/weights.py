"""The stages that take a checkpoint to an artifact's weights."""

import functools
import json
import logging
from collections import ChainMap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx_ir as ir
import safetensors.torch

from lmkiln.artifacts import serde
from lmkiln.artifacts.folds import FOLDS, FOLDS_FILE
from lmkiln.artifacts.images import VISION_FILE
from lmkiln.artifacts.manifest import MTP, Comparison, Dimensions, Manifest, Source
from lmkiln.artifacts.text import TEXT_FILE, TOKENIZER_FILE
from lmkiln.artifacts.writer import DRAFT_GRAPH_FILE, GRAPH_FILE, SOURCE_CONFIG_FILE, TOWER_GRAPH_FILE, Location
from lmkiln.calibration_data import corpus
from lmkiln.compiler.frontend.models.mtp import HAS_MTP, build_mtp
from lmkiln.compiler.ir import graph as graphs
from lmkiln.compiler.ir.evaluator import Progress
from lmkiln.compiler.ir.stored import parse, pending_weights, serialise
from lmkiln.compiler.ir.weights import Spill, read_tensor
from lmkiln.compiler.probes import PROBE_LENGTHS
from lmkiln.errors import UsageError
from lmkiln.options import CompileOptions
from lmkiln.passes.quantise.distributed import CalibrationGroup
from lmkiln.passes.quantise.metrics import measure_quality
from lmkiln.pipeline import digests, drafts, resources
from lmkiln.pipeline.context import BuildContext, BuildState
from lmkiln.pipeline.quantise import Quantisation, calibration_samples, count_parameters, journal_for, journalled_bytes
from lmkiln.source import SourceModel, within_vocabulary
from lmkiln.verify.perplexity import measure_perplexity
from lmkiln.verify.source_check import compare_with_transformers, import_transformers

log = logging.getLogger(__name__)


class WeightSpec:
    """The model, options and calibration samples that decide an artifact's weights. It downloads no weights."""

    def __init__(self, model: str, options: CompileOptions, ranks: CalibrationGroup) -> None:
        self.options, self.ranks = options, ranks
        self.source = SourceModel.open(
            model, options.revision, options.session_len, options.text_only, options.hf_overrides, options.adapter
        )
        self.context = options.session_len or self.source.decoder.context
        if not 1 < self.context <= self.source.decoder.context:
            raise UsageError(
                f"--session-len must be from 2 to the model's context, {self.source.decoder.context}. "
                "--hf-overrides can extend that."
            )

    @functools.cached_property
    def samples(self) -> Sequence[Sequence[int]]:
        return calibration_samples(self.source, self.options, self.ranks.device)

    @functools.cached_property
    def digest(self) -> str:
        adapter = self.source.adapter.folder if self.source.adapter else None
        return digests.weights_digest(self.source.folder, self.options, self.samples, adapter)

    def quantisation(self) -> Quantisation:
        samples, graph = self.samples, self.source.graph(self.options.random_weights, self.ranks.device)
        graphs.check(graph, "the frontend")
        return Quantisation(self.source, graph, self.options, self.ranks, samples)


class WeightBuilder:
    """Checks, quantises and writes the weights.

    Construction refuses what cannot be built, before the long work.
    """

    def __init__(self, spec: WeightSpec, build: BuildContext) -> None:
        self._spec, self._build = spec, build
        self._locations: dict[str, Location] = {}  # of the weights that were last stored
        source, random_weights = spec.source, spec.options.random_weights
        named = spec.options.draft
        draft = drafts.draft_model(named, source, random_weights, build.device) if named else None
        self.quantisation = spec.quantisation()
        self._has_mtp = not (named or random_weights) and drafts.has_mtp(source, self.quantisation.graph)
        self.quantisation.graph.meta[HAS_MTP] = self._has_mtp
        self.outline = self.quantisation.outline()
        self.tokens = sum(map(len, self.quantisation.samples))
        tower = source.tower(random_weights, build.device) if source.vision else None
        if tower is not None:
            graphs.check(tower, "the frontend")
        self.state = BuildState(self.quantisation.graph, tower, source.tokenizer, self._manifest(tower))
        self.state.draft = self._mtp(self.outline) if self._has_mtp else draft
        self._probe = self.state.sequences(PROBE_LENGTHS)[0]
        measurable = self.quantisation.quantiser and source.tokenizer and not random_weights
        self.held_out = self._evaluation_sequences() if measurable else []

        if self.quantisation.quantiser and self.tokens:
            graph, quantiser = self.state.graph, self.quantisation.quantiser
            work = resources.calibration_bytes(graph, quantiser, self.tokens // spec.ranks.count)
            if spec.options.refine:
                work = max(work, resources.refinement_bytes(graph, quantiser, self.quantisation.refined_tokens))
            resources.require_memory(work, build.device, "Calibration", "lower --calib-samples")
        if self.held_out:
            work = resources.evaluation_bytes(self.outline, 2, sum(map(len, self.held_out)))
            resources.require_memory(work, build.device, "Measuring quality")

    def disk_bytes(self) -> int:
        """Peak disk use. Quantised weights are on the disk twice until the compile ends."""
        weights, tower = self.outline.initializers, self.state.tower
        made = resources.stored_bytes(
            v for name, v in weights.items() if name not in self.quantisation.graph.initializers
        )
        others = (graph.initializers for graph in (tower, self.state.draft) if graph is not None)
        stored = resources.stored_bytes(ChainMap(weights, *others).values())
        if self._spec.options.refine:  # which journals them again, and gives up its spill before any are written
            spilled = resources.spilled_bytes(self.quantisation.graph, self.quantisation.refined_tokens)
            stored, made = max(stored, spilled), 2 * made
        return stored + max(made - journalled_bytes(self._build.output), 0)

    def compare(self, progress: Progress) -> None:
        source, state = self._spec.source, self.state
        comparisons = compare_with_transformers(source, state.graph, state.tower, self._probe, self._build.device)
        state.update_manifest(comparisons=comparisons)

    def measure_perplexity(self, progress: Progress) -> None:
        tokenizer = self._spec.source.require_tokenizer()
        perplexity = measure_perplexity(self.state.graph, tokenizer, self._build.device, progress)
        self.state.update_manifest(perplexity=perplexity)
        for warning in perplexity.warnings():
            log.warning("%s", warning)

    def quantise(self, progress: Progress) -> None:
        journal = journal_for(self._build.output, self._spec.digest)
        self.state.graph, linears = self.quantisation.run(journal, Spill(self._build.scratch), progress)
        self.state.update_manifest(linears=tuple(linears))

    def measure(self, progress: Progress) -> None:
        original, device = self.quantisation.graph, self._build.device
        [quality] = measure_quality(original, [self.state.graph], self.held_out, device, progress)
        self.state.update_manifest(quality=quality)

    def write(self, progress: Progress) -> None:
        source, writer, state = self._spec.source, self._build.writer, self.state
        if folds := state.graph.meta.get(FOLDS):
            writer.add(FOLDS_FILE, safetensors.torch.save(folds))
        with ThreadPoolExecutor(2) as pool:
            if not self._spec.options.random_weights:
                pool.submit(import_transformers)
            digest = pool.submit(lambda: self._spec.digest)  # which may have the whole checkpoint to hash
            state.graph = self._store(state.graph, GRAPH_FILE)
        state.update_manifest(inputs=digest.result())
        writer.add(TEXT_FILE, serde.encode(source.text, indent=2))
        writer.add(SOURCE_CONFIG_FILE, json.dumps(source.decoder_json, indent=2).encode())
        if source.tokenizer_json is not None:
            writer.add(TOKENIZER_FILE, source.tokenizer_json)
        if state.draft is not None:
            draft = self._mtp(state.graph) if self._has_mtp else state.draft
            draft.name = graphs.DRAFT_GRAPH
            state.draft = self._store(draft, DRAFT_GRAPH_FILE, stem="draft-")
        if source.vision and state.tower is not None:
            state.tower = self._store(state.tower, TOWER_GRAPH_FILE, stem="vision-")
            writer.add(VISION_FILE, serde.encode(source.vision.config, indent=2))

    def _store(self, graph: ir.Graph, file: str, stem: str = "") -> ir.Graph:
        """Writes a graph, and returns it as a later compile would read it, so that later plans match the first.

        Its weights then come from the shards, and are not unpacked from the checkpoint again.
        """
        writer, threads = self._build.writer, resources.shards_at_once(self._build.device)
        shared = self._locations if file == DRAFT_GRAPH_FILE else {}  # an MTP layer's embedding and head
        pending = [weight for weight in pending_weights(graph) if weight.name not in shared]
        locations = self._locations = shared | writer.add_weights(pending, stem, threads)
        writer.add(file, serialised := serialise(graph, locations))
        return parse(serialised, lambda name: read_tensor(writer.folder / locations[name].file, name))

    def _mtp(self, decoder: ir.Graph) -> ir.Graph:
        return build_mtp(self._spec.source.config, self._spec.source.stored_checkpoint(), decoder)

    def _evaluation_sequences(self) -> list[list[int]]:
        source = self._spec.source
        sequences = corpus.evaluation_sequences(source.require_tokenizer(), self._spec.context)
        return within_vocabulary(sequences, source.decoder.vocabulary)

    def _manifest(self, tower: ir.Graph | None) -> Manifest:
        folder, config, options = self._spec.source.folder, self._spec.source.config, self._spec.options
        parameters = count_parameters(self.quantisation.graph) + (0 if tower is None else count_parameters(tower))
        drafter = MTP if self._has_mtp else options.draft and Path(options.draft).name
        return Manifest(
            source=Source(folder.name, folder.revision, config.family, options.random_weights, config.dtype),
            dimensions=Dimensions(
                parameters, len(config.decoder.layers), config.decoder.vocabulary, self._spec.context
            ),
            settings=self.quantisation.settings() | ({"draft": drafter} if drafter else {}),
            versions=digests.versions(),
            comparisons=(Comparison("decoder", ran=False, reason="its weights are random"),),  # or `compare` says
            quality=None,
            plans=(),
            files={},
        )
