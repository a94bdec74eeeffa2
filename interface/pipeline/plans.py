"""The stages that build plans for an artifact's weights. They need no checkpoint."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import safetensors.torch
import torch

from lmkiln.artifacts import serde
from lmkiln.artifacts.adapter_slots import ADAPTER_PROBES_FILE, BASIS_FILE
from lmkiln.artifacts.images import VISION_FILE, VisionConfig
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.mixture_probes import MIXTURE_PROBES_FILE, decode_mixture_probes, encode_mixture_probes
from lmkiln.artifacts.plans import PREVIOUS_STATES, PlanKey
from lmkiln.artifacts.probes import (
    PROBES_FILE,
    TOWER_PROBES_FILE,
    Deviation,
    MixtureDeviation,
    TowerProbes,
    encode_probes,
)
from lmkiln.compiler.backends.base import Lowered, LoweringJob
from lmkiln.compiler.backends.targets import (
    DRAFTS,
    backend_for,
    check_tunable,
    has_feature,
    plan_keys,
    with_fastest_products,
)
from lmkiln.compiler.frontend.models.vision.splicing import embedding_of
from lmkiln.compiler.ir.evaluator import Float16Overflow, Progress, part_of
from lmkiln.compiler.ir.graph import inputs_of, weight_of
from lmkiln.compiler.mixture_probes import make_mixture_probes, mixture_tolerances, mixtures_of
from lmkiln.compiler.probes import PROBE_LENGTHS, make_probes, make_tower_probes
from lmkiln.errors import UsageError
from lmkiln.options import CompileOptions
from lmkiln.passes.adapters import admit_adapters
from lmkiln.passes.hidden_states import expose_hidden_states
from lmkiln.passes.quantise.activations import has_four_bit_weights, quantise_activations
from lmkiln.passes.quantise.kv_cache import quantise_cache
from lmkiln.passes.quantise.metrics import measure_quality
from lmkiln.passes.quantise.weight_only import weight_only
from lmkiln.pipeline import lowering, overflow, resources
from lmkiln.pipeline.adapter_sites import encode_basis, find_sites
from lmkiln.pipeline.context import BuildContext, BuildState
from lmkiln.pipeline.digests import plan_digest

log = logging.getLogger(__name__)

_QUALITY_LENGTHS = (256, 256)  # few, because even a float compile runs them once for each precision
_SPLICED_TOKENS = 8  # of a probe, whose embeddings stand in for an image's features


def keys_for(options: CompileOptions, checkpoint_dtype: str) -> list[PlanKey]:
    targets, degrees = options.target or ["auto"], options.tp or [1]
    keys = plan_keys(
        targets,
        options.arch,
        degrees,
        options.kv_bits,
        options.dtype,
        checkpoint_dtype,
        options.no_plugins,
        options.act_bits or 16,
        options.lora_rank or 0,
    )
    if options.tune:
        check_tunable(keys)
    return keys


class PlanBuilder:
    """Records probes and builds the plans. Construction refuses what cannot be built, before the long work.

    `outline` has the shapes that the graph will have once it is quantised. `config` gives the decoder's.
    """

    def __init__(
        self,
        state: BuildState,
        outline: ir.Graph,
        keys: Sequence[PlanKey],
        options: CompileOptions,
        build: BuildContext,
        config: Callable[[], dict[str, Any]],
    ) -> None:
        self.state, self.keys, self._options, self._build = state, list(keys), options, build
        self._outline = outline
        self._sites = find_sites(outline, config()) if any(key.lora_rank for key in keys) else {}
        self._adapter_probes: dict[PlanKey, tuple[bytes, Deviation]] = {}
        self._tower_tolerances: dict[str, Deviation] = {}  # by dtype
        self._tower_requires: dict[str, set[str]] = {}  # by the tower's folder
        self._tolerances: dict[PlanKey, Deviation] = {}
        self._mixture_tolerances: dict[PlanKey, MixtureDeviation] = {}
        self._weight_bytes = resources.stored_bytes(outline.initializers.values())
        self._embedding = sum(backend_for(key).embeds_weights for key in keys)
        if options.act_bits and not has_four_bit_weights(outline):
            raise UsageError(
                "--act-bits is for 4-bit weights, and this model has none. Add --quant awq, or take an AWQ or GPTQ "
                "checkpoint. 8-bit weights decide their own activations."
            )
        lowering.check_plans(outline, keys, state.tower)
        if state.draft is not None:
            lowering.check_plans(state.draft, [key for key in keys if has_feature(key, DRAFTS)])

        manifest, low = state.manifest, sorted({key.kv_bits for key in keys} - {16}, reverse=True)
        measurable = not manifest.source.random_weights
        self._new_caches = [bits for bits in low if measurable and str(bits) not in manifest.kv_quality]
        self._new_activations = measurable and manifest.act_quality is None and any(key.act_bits == 8 for key in keys)
        self.unmeasured = len(self._new_caches) + self._new_activations  # precisions
        tokens = sum(map(len, state.sequences(_QUALITY_LENGTHS if self.unmeasured else PROBE_LENGTHS)))
        work = resources.evaluation_bytes(outline, 1 + self.unmeasured, tokens)
        resources.require_memory(
            work, build.device, "This compile", "plan only --kv-bits 16" if self._new_caches else ""
        )
        if self._embedding:
            resources.require_memory(self._weight_bytes // 2, torch.device("cpu"), "An engine with the weights inside")

    def disk_bytes(self) -> int:
        """The plans' size. Only an engine without plugins counts: it holds the weights, at half their float32 size."""
        return self._embedding * self._weight_bytes // 2

    def start_kernels(self) -> None:
        """Has the first plan's kernels compiled in the background, during the stages that come before it."""
        if self.keys:
            self._build.head_start.begin(self._outline, self._sites, self._job(self.keys[0], lambda share: None))

    def measure_precisions(self, progress: Progress) -> None:
        """Measures what each planned precision of the cache or the activations costs, against 16 bits."""
        state = self.state
        changed = [quantise_cache(state.graph, bits) for bits in self._new_caches]
        changed += [quantise_activations(state.graph, 8)] if self._new_activations else []
        sequences = state.sequences(_QUALITY_LENGTHS)
        qualities = measure_quality(state.graph, changed, sequences, self._build.device, progress)
        warnings = []
        if self._new_activations:
            state.update_manifest(act_quality=qualities.pop())
            warnings.append(state.manifest.act_warning(8))
        measured = dict(zip(map(str, self._new_caches), qualities, strict=True))
        state.update_manifest(kv_quality=state.manifest.kv_quality | measured)
        for warning in filter(None, [*warnings, *map(state.manifest.kv_warning, self._new_caches)]):
            log.warning("%s", warning)

    def record_probes(self, progress: Progress) -> None:
        if self._options.dtype == "auto":
            self.keys = [with_fastest_products(key, self.state.graph) for key in self.keys]
        try:
            overflow.check_peaks(self.state.manifest.linears, self.keys)
            self._record_probes(progress)
        except Float16Overflow as found:
            self.keys = overflow.widened(self.keys, found, self._options.dtype)
            self._record_probes(progress)

    def build_towers(self, progress: Progress) -> None:
        assert self.state.tower is not None
        distinct = {key.tower_path(""): key for key in self.keys}
        for done, (folder, key) in enumerate(distinct.items()):
            job, tolerance = self._job(key, part_of(progress, done, len(distinct))), self._tower_tolerances[key.dtype]
            self._tower_requires[folder] = lowering.build_tower(self.state.tower, job, tolerance, self._build.writer)

    def build_plans(self, progress: Progress) -> None:
        self._build.head_start.wait()
        for done, key in enumerate(self.keys):
            job = self._job(key, part_of(progress, done, len(self.keys)))
            lowered = self._build_plan(job)
            requires = tuple(sorted(lowered.requires | self._tower_requires.get(key.tower_path(""), set())))
            digest = plan_digest(key, self._options)
            entry = PlanEntry(key, lowered.ops, self._tolerances[key], lowered.built_with, digest, requires)
            self.state.update_manifest(plans=(*self.state.manifest.plans, entry))

    def _build_plan(self, job: LoweringJob) -> Lowered:
        key, writer, graph = job.key, self._build.writer, self.state.graph
        tolerances: dict[str, Any] = {"mixture_tolerance": self._mixture_tolerances.get(key)}
        if key.lora_rank:
            probes, adapter_tolerance = self._adapter_probes[key]
            writer.add(key.path(ADAPTER_PROBES_FILE), probes)
            tolerances |= {"adapter_tolerance": adapter_tolerance}
        if (draft := self.state.draft) is None or not has_feature(key, DRAFTS):
            return lowering.build_plan(graph, job, writer, self._sites, **tolerances)
        if any(value.name == PREVIOUS_STATES for value in draft.inputs):
            graph, draft = map(expose_hidden_states, (graph, draft))
        main_job, draft_job = (dataclasses.replace(job, progress=part_of(job.progress, half, 2)) for half in (0, 1))
        lowered = lowering.build_plan(graph, main_job, writer, self._sites, **tolerances)
        return lowered.also_requiring(lowering.build_plan(draft, draft_job, writer, {}).requires)

    def _job(self, key: PlanKey, progress: Progress) -> LoweringJob:
        context = self.state.manifest.dimensions.context
        return LoweringJob(key, context, self._build.scratch, progress, self._options.tune)

    def _record_probes(self, progress: Progress) -> None:
        """Records the probes that are missing. Existing ones stay, since the kept plans were checked against them."""
        graph, earlier = self.state.graph, self.state.probes
        recorded = [probe.token_ids for probe in next(iter(earlier.values()), [])]
        sequences = recorded or self.state.sequences(PROBE_LENGTHS)
        if self.state.tower is not None:
            self._record_tower_probes(self.state.tower, sequences[0])
        exact = {key.kv_bits: quantise_cache(weight_only(graph), key.kv_bits) for key in self.keys}
        planned = {key: lowering.specialise(graph, key) for key in self.keys}
        probes, self._tolerances = make_probes(exact, planned, sequences, self._build.device, progress)
        self._build.writer.add(PROBES_FILE, encode_probes(probes | earlier))
        if mixtures_of(graph):
            self._record_mixture_probes(planned)
        if self._sites:
            self._record_adapter_probes(exact, planned, sequences[-1])

    def _record_adapter_probes(
        self, exact: dict[int, ir.Graph], planned: dict[PlanKey, ir.Graph], token_ids: list[int]
    ) -> None:
        writer = self._build.writer
        writer.add(BASIS_FILE, encode_basis(self.state.graph, self._sites, writer.files, writer.read))
        for rank in {key.lora_rank for key in planned} - {0}:
            adapted = functools.partial(admit_adapters, sites=self._sites, rank=rank)
            probes, tolerances = make_probes(
                {bits: adapted(graph) for bits, graph in exact.items()},
                {key: adapted(graph) for key, graph in planned.items() if key.lora_rank == rank},
                [token_ids],
                self._build.device,
                lambda share: None,
            )
            for key, tolerance in tolerances.items():
                self._adapter_probes[key] = encode_probes({key.kv_bits: probes[key.kv_bits]}), tolerance

    def _record_mixture_probes(self, planned: dict[PlanKey, ir.Graph]) -> None:
        writer, device = self._build.writer, self._build.device
        if MIXTURE_PROBES_FILE not in writer.files:
            probes = make_mixture_probes(weight_only(self.state.graph), device)
            writer.add(MIXTURE_PROBES_FILE, encode_mixture_probes(probes))
        probes = decode_mixture_probes(writer.read(MIXTURE_PROBES_FILE))
        self._mixture_tolerances = mixture_tolerances(probes, planned, device)

    def _record_tower_probes(self, tower: ir.Graph, token_ids: Sequence[int]) -> None:
        dtypes = {key.dtype for key in self.keys}
        config = serde.decode(VisionConfig, self._build.writer.read(VISION_FILE), VISION_FILE)
        pixels, expected, self._tower_tolerances = make_tower_probes(tower, config, dtypes, self._build.device)
        if TOWER_PROBES_FILE not in self._build.writer.files:
            ids = torch.tensor(token_ids[:_SPLICED_TOKENS])
            embeddings = weight_of(inputs_of(embedding_of(self.state.graph))[0]).load()[ids].float().cpu()
            probes = TowerProbes(pixels, expected, ids, embeddings)
            self._build.writer.add(TOWER_PROBES_FILE, safetensors.torch.save(probes._asdict()))
