"""Which session and which executor run each kind of plan, and which features this runtime has."""

import importlib
from dataclasses import replace
from typing import Any

from lmkiln.artifacts import plans
from lmkiln.artifacts.formats import LAYOUTS
from lmkiln.artifacts.manifest import PlanEntry
from lmkiln.artifacts.plan_files import PlanFiles
from lmkiln.artifacts.reader import Artifact
from lmkiln.errors import UsageError
from lmkiln.plugins.ascend import atc, chips
from lmkiln.plugins.cuda.architectures import torch_unsupported_reason
from lmkiln.plugins.distributed.communicator import Communicator
from lmkiln.plugins.ops.torch_ops import TORCH_OPS
from lmkiln.plugins.tensorrt.library import PACKAGES, load_library
from lmkiln.runtime.executors.base import Executor
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.mixture_probes import replay_mixture_probes
from lmkiln.runtime.sessions.base import Session

# In order of preference. Each module is imported only when a plan needs it.
KINDS = {
    "cuda": ("cuda.CudaSession", "cuda_graphs.GraphedExecutor"),
    "tensorrt": ("tensorrt.PluginSession", "cuda_graphs.GraphedExecutor"),
    "tensorrt-noplugins": ("tensorrt.PluginFreeSession", "standard.StandardExecutor"),
    "ascend": ("ascend.session.AscendSession", "ascend.AscendExecutor"),
    "onnx": ("onnx.OnnxSession", "standard.StandardExecutor"),
}

_DRAFTED_SEQUENCES = 32  # in one step. With more, the decoder is bound by arithmetic, and drafts gain nothing
_INPUTS = (
    *(plans.TOKEN_IDS, plans.POSITIONS, plans.QUERY_STARTS, plans.PAGE_TABLE, plans.LOGIT_ROWS),
    *(plans.IMAGE_FEATURES, plans.IMAGE_MASK, plans.PIXELS, plans.STATE_SLOTS, plans.WINDOW_TABLE),
    *(plans.ADAPTER_TILES, plans.PREVIOUS_STATES, plans.AXIS_POSITIONS),
    *(*plans.IMAGE_GROUPS, *plans.WINDOW_GROUPS, plans.POSITION_TAPS, plans.POSITION_SHARES),
)
KNOWN_FEATURES = {
    plans.PAGED_KV,
    plans.WINDOWED_KV,
    plans.RECURRENT_STATE,
    plans.MIXTURES,
    plans.PROFILES,
    *(f"input:{name}" for name in _INPUTS),
    *(f"layout:{name}" for name in LAYOUTS),
    *(f"call:{name}" for name in (*TORCH_OPS, plans.ALL_REDUCE, plans.ALL_GATHER)),
}


def unsupported_reason(entry: PlanEntry) -> str | None:
    """Why this machine cannot run that plan, if it cannot."""
    if entry.key.kind not in KINDS:
        return "it needs a newer lmkiln"
    if unknown := sorted(set(entry.requires) - KNOWN_FEATURES):
        return f"it needs a newer lmkiln, for {', '.join(unknown)}"
    return _class("sessions", KINDS[entry.key.kind][0]).unsupported_reason(entry)


def require_runnable(target: str) -> None:
    """Refuses a target that this machine cannot run a new plan of, so that nobody waits for a compile to hear it."""
    if target == "ascend":
        chips.require_local_chip()
        if not atc.installed():
            raise UsageError(
                f"The ascend target builds its models with `atc`, which is not on PATH. {chips.SET_UP_CANN}."
            )
    elif target in ("cuda", "tensorrt") and (reason := torch_unsupported_reason()):
        raise UsageError(f"The {target} target cannot run here: {reason}.")
    elif target == "tensorrt":
        refusals = [library.driver_refusal() for library in filter(None, map(load_library, PACKAGES))]
        if refusals and all(refusals):
            raise UsageError(f"The tensorrt target cannot run here: {refusals[0]}.")


def open_session(files: PlanFiles, group: Communicator | None = None) -> Session:
    return _class("sessions", KINDS[files.key.kind][0])(files, group)


def open_executor(artifact: Artifact, entry: PlanEntry, limits: Limits, group: Communicator | None) -> Executor:
    files, kind = PlanFiles(artifact, entry, group.rank if group else 0), _class("executors", KINDS[entry.key.kind][1])
    session = open_session(files, group)
    with session.closing_on_failure():
        replay_mixture_probes(session)  # here, because each rank checks its own share
        draft = open_session(replace(files, draft=True), group) if limits.drafts else None
        executor: Executor = kind(session, limits, draft)
        if draft:
            sequences = min(executor.max_sequences, _DRAFTED_SEQUENCES)
            executor.drafter = kind(draft, Limits(context=executor.context, sequences=sequences), decoder=executor)
        return executor


def _class(package: str, path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"lmkiln.runtime.{package}.{module}"), name)
