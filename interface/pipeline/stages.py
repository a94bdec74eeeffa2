"""The stages of a compile, in order. `lowering.py` lists the passes that then make each plan."""

import errno
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from lmkiln.artifacts.atomic import staged
from lmkiln.artifacts.hub import find_artifact
from lmkiln.artifacts.manifest import FORMAT_VERSION, PlanEntry
from lmkiln.artifacts.plans import PlanKey
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.writer import ArtifactWriter
from lmkiln.compiler.backends.targets import DRAFTS, check_features, require_features
from lmkiln.errors import UsageError
from lmkiln.options import WEIGHT_SETTINGS, CompileOptions
from lmkiln.passes.quantise.distributed import CalibrationGroup, init_distributed
from lmkiln.pipeline import incremental, resources
from lmkiln.pipeline.adapter_sites import recorded_config
from lmkiln.pipeline.context import BuildContext, Stage
from lmkiln.pipeline.head_start import HeadStart
from lmkiln.pipeline.plans import PlanBuilder, keys_for
from lmkiln.pipeline.quantise import journal_for
from lmkiln.pipeline.weights import WeightBuilder, WeightSpec

log = logging.getLogger(__name__)

Report = Callable[[str, float], None]  # takes what is being done, and the share of the whole compile that is done

# What is wrong with the output's place or its disk. Any other OSError is unexpected, and is reported as such.
_STORAGE_ERRORS = {
    *(errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    *(errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.ELOOP),
}


class _Work(NamedTuple):
    """The stages and plans that the output still needs."""

    weight_stages: list[Stage]
    plans: PlanBuilder
    calibrates: bool = False  # which the other ranks help with


def compile_model(
    model: str, output: Path, options: CompileOptions, report: Report = lambda *_: None, shared: bool = False
) -> bool:
    """Runs a compile, and returns whether this process wrote the artifact.

    Under torchrun, the other ranks only calibrate. A `shared` output is the cache's: if another process is compiling
    it, this one waits, and then finds it up to date.
    """
    try:
        with init_distributed(f"{model} {output}") as ranks:
            journal = journal_for(output)
            if ranks.writes:
                with staged(output, journal.remove, wait=shared) as (folder, scratch), HeadStart() as head_start:
                    build = BuildContext(output, ArtifactWriter(folder), scratch, ranks.device, head_start)
                    work = _Planner(options, ranks, build).plan(model)
                    ranks.broadcast_flag(work is not None and work.calibrates)
                    if work is not None:
                        _run(work, build.writer, report)
            elif ranks.broadcast_flag():
                WeightSpec(model, options, ranks).quantisation().calibrate(journal)
            return ranks.writes
    except OSError as error:
        if error.errno not in _STORAGE_ERRORS:
            raise
        raise UsageError(f"Cannot compile to {output}: {error}.") from error
    except torch.OutOfMemoryError as error:
        raise UsageError(
            "The GPU has too little free memory for this compile. Calibrate on fewer tokens, share them among cards "
            "with torchrun, or set CUDA_VISIBLE_DEVICES= and name an --arch, to work on the CPU."
        ) from error


class _Planner:
    """Finds what must be built, and refuses whatever can be refused, before any long work starts."""

    def __init__(self, options: CompileOptions, ranks: CalibrationGroup, build: BuildContext) -> None:
        self.options, self.ranks, self.build = options, ranks, build

    def plan(self, model: str) -> _Work | None:
        """The work to do, or None if the output is up to date."""
        options, output = self.options, self.build.output
        if folder := find_artifact(model, options.revision):
            options.refuse(WEIGHT_SETTINGS, f"{model} is already compiled, and can only be given more plans")
            return self._add_plans(Artifact(folder))

        spec = WeightSpec(model, options, self.ranks)
        keys = keys_for(options, spec.source.config.dtype)
        decoder = spec.source.decoder  # which tells before the weights are downloaded
        check_features(keys, [layer.attention for layer in decoder.layers], decoder.has_experts)
        require_features(keys, [DRAFTS] * bool(options.draft))
        if options.force or (earlier := incremental.with_the_same_weights(output, spec)) is None:
            return self._from_checkpoint(spec, keys)
        if incremental.stale_keys(earlier, keys, options) or incremental.kept_plans(earlier, keys):
            log.info("The weights of %s are up to date, so only its plans are built.", output)
            return self._from_artifact(earlier, [], keys)
        log.info("%s is up to date. --force builds it again.", output)
        return None

    def _add_plans(self, artifact: Artifact) -> _Work | None:
        keys = keys_for(self.options, incremental.checkpoint_dtype(artifact))
        keys = keys if self.options.force else incremental.stale_keys(artifact, keys, self.options)
        keys = incremental.with_tower_sharers(artifact, keys)
        artifact.check_files()
        if keys or artifact.folder.resolve() != self.build.output.resolve():
            return self._from_artifact(artifact, incremental.kept_plans(artifact, keys), keys)
        log.info("%s has those plans already. --force builds them again.", artifact.folder)
        return None

    def _from_checkpoint(self, spec: WeightSpec, keys: Sequence[PlanKey]) -> _Work:
        weights = WeightBuilder(spec, self.build)
        plans = PlanBuilder(
            weights.state, weights.outline, keys, self.options, self.build, lambda: spec.source.decoder_json
        )
        resources.require_disk(weights.disk_bytes() + plans.disk_bytes(), self.build.output)
        quantising_cost = 2 * weights.tokens + 5_000 if weights.tokens else 300
        real, quantiser = not self.options.random_weights, weights.quantisation.quantiser
        compare = Stage("Comparing with transformers", weights.compare, 600 if real else 0)
        make = [
            Stage("Quantising", weights.quantise, quantising_cost if quantiser else 0),
            Stage("Measuring quality", weights.measure, 5_000 if weights.held_out else 0),
            Stage("Writing weights", weights.write, 150),
        ]
        # Weights that stay as they are get compared as written, which also spares unpacking them again.
        stages = [compare, *make] if quantiser else [*make, compare]
        if real and spec.source.tokenizer:
            stages.append(Stage("Measuring perplexity", weights.measure_perplexity, 600))
        return _Work(stages, plans, calibrates=weights.tokens > 0)

    def _from_artifact(self, artifact: Artifact, kept: Sequence[PlanEntry], keys: Sequence[PlanKey]) -> _Work:
        weights = incremental.ReusedWeights(artifact, kept, self.build)
        config = functools.partial(recorded_config, artifact)
        plans = PlanBuilder(weights.state, weights.state.graph, keys, self.options, self.build, config)
        resources.require_disk(weights.disk_bytes() + plans.disk_bytes(), self.build.output)
        return _Work([Stage("Taking the weights", weights.carry_over, 50)], plans)


def _run(work: _Work, writer: ArtifactWriter, report: Report) -> None:
    plans, state = work.plans, work.plans.state
    plan_cost = sum(6e11 if key.arch else 1e10 for key in plans.keys) / state.manifest.dimensions.parameters
    stages = [
        *work.weight_stages,
        Stage("Measuring precisions", plans.measure_precisions, 800 * plans.unmeasured),
        Stage("Recording probes", plans.record_probes, 600 if plans.keys else 0),
        Stage("Building the tower", plans.build_towers, 0 if state.tower is None else plan_cost),
        Stage("Building plans", plans.build_plans, plan_cost),
    ]
    done, total = 0.0, sum(stage.cost for stage in stages)
    plans.start_kernels()
    for label, run, cost in stages:
        if cost:
            report(label, done / total)
            run(lambda share: report(label, (done + cost * share) / total))  # noqa: B023 - called at once
            done += cost
    state.update_manifest(format_version=FORMAT_VERSION, files=dict(sorted(writer.files.items())))
    writer.finish(state.manifest)
