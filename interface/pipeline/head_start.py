"""Compiles a plan's kernels while the weights are written and the probes recorded.

Kernels depend on shapes alone. So a plan is lowered early, in a thread, and thrown away: NVRTC's results are cached by
their source, and the real lowering finds them there. A wrong guess, such as a dtype that the probes then widen, costs
only time.
"""

import threading
from collections.abc import Mapping
from concurrent.futures import CancelledError
from dataclasses import replace

import onnx_ir as ir

from lmkiln.artifacts.plans import AdapterSite
from lmkiln.artifacts.prefetch import torch_threads
from lmkiln.compiler.backends.base import LoweringJob
from lmkiln.compiler.ir.stored import as_stored
from lmkiln.pipeline import lowering


class HeadStart:
    """A thread that lowers plans ahead of need. Leaving its `with` block stops it."""

    def __init__(self) -> None:
        self._thread = torch_threads(1)
        self._stopped = threading.Event()

    def __enter__(self) -> "HeadStart":
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self.wait()

    def begin(self, outline: ir.Graph, sites: Mapping[str, AdapterSite], job: LoweringJob) -> None:
        """Starts on a plan. An error is not reported from here, since the real lowering will meet it too."""
        if job.key.target == "cuda" and not job.tune:  # tuning needs the card to itself, and an engine is not cached
            self._thread.submit(self._lower, as_stored(outline), sites, replace(job, progress=self._check))

    def wait(self) -> None:
        self._thread.shutdown()

    def _lower(self, graph: ir.Graph, sites: Mapping[str, AdapterSite], job: LoweringJob) -> None:
        lowering.lower(lowering.ranks_of(graph, job.key, sites)[0].graph, job)

    def _check(self, share: float) -> None:
        if self._stopped.is_set():
            raise CancelledError
