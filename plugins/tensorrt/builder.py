"""Builds an engine from an ONNX file in a child process, so that a crash in the library is just another error."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lmkiln.artifacts import serde
from lmkiln.errors import CheckError, Error
from lmkiln.plugins.tensorrt.library import Library, load_library
from lmkiln.plugins.tensorrt.plugin import Enqueue, plugins_of
from lmkiln.plugins.tensorrt.spec import PluginSpec

ONNX_NAME = "network.onnx"
_JOB, _ENGINE, _FAILURE, _LOG = "job.json", "engine", "failure.txt", "stderr.txt"
_PROGRESS = "lmkiln-progress "

Shapes = dict[str, tuple[tuple[int, ...], ...]]  # each dynamic input's smallest, usual and largest


@dataclass(frozen=True)
class BuildJob:
    package: str
    arch: str
    profiles: tuple[Shapes, ...]
    plugin_nodes: tuple[str, ...] = ()  # the nodes that must become plugins
    kernels: str = ""


def build_engine(library: Library, job: BuildJob, folder: Path, progress: Callable[[float], None]) -> bytes:
    """Builds the engine of `folder`'s ONNX file. The build may write in that folder."""
    (folder / _JOB).write_bytes(serde.encode(job))
    environment = dict(os.environ)
    if torch.cuda.is_available():
        torch.cuda.empty_cache()  # the builder may time kernels, and calibration has left the card's memory with torch
        environment["CUDA_VISIBLE_DEVICES"] = _current_card()
    if extra := library.child_library_folder(folder):
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(extra), os.getenv("LD_LIBRARY_PATH")]))
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    with (
        (folder / _LOG).open("w") as log,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment, text=True) as child,
    ):
        try:
            for line in child.stdout or ():
                if line.startswith(_PROGRESS):
                    progress(float(line.removeprefix(_PROGRESS)))
        except BaseException:
            child.kill()
            raise

    if child.returncode == 0:
        return (folder / _ENGINE).read_bytes()
    if (folder / _FAILURE).exists():
        raise CheckError((folder / _FAILURE).read_text())
    cause = signal.Signals(-child.returncode).name if child.returncode < 0 else f"exit status {child.returncode}"
    last_words = " ".join((folder / _LOG).read_text(errors="replace").strip().splitlines()[-3:])
    raise CheckError(f"{library} crashed ({cause}) while building the engine for {job.arch}. {last_words}".strip())


def _current_card() -> str:
    """This thread's GPU, as CUDA_VISIBLE_DEVICES names it. Left to itself, the child would take the first."""
    index, visible = torch.cuda.current_device(), os.getenv("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[index].strip() if visible else str(index)


def build_in_this_process(library: Library, job: BuildJob, folder: Path) -> bytes:
    trt = library.trt
    builder = trt.Builder(library.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    config = builder.create_builder_config()
    config.progress_monitor = monitor = _progress_monitor(trt)  # noqa: F841 - the config does not keep it alive
    config.clear_flag(trt.BuilderFlag.TF32)  # rotary angles and scores need all of float32
    config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
    for inputs in job.profiles:
        profile = builder.create_optimization_profile()
        for name, shapes in inputs.items():
            profile.set_shape(name, *shapes)
        config.add_optimization_profile(profile)

    plugins = plugins_of(library) if job.plugin_nodes else None
    if plugins:
        plugins.kernels[job.kernels] = idle = _IdleKernels()  # noqa: F841 - the table holds it weakly

    def require(succeeded: bool, what: str) -> None:
        if plugins:
            plugins.raise_failure()
        if not succeeded:
            raise library.failure(what)

    parser = trt.OnnxParser(network, library.logger)
    require(parser.parse_from_file(str(folder / ONNX_NAME)), "read the network")
    layers = (network.get_layer(index) for index in range(network.num_layers))
    made = {layer.name for layer in layers if layer.type == trt.LayerType.PLUGIN_V3}
    if lost := [name for name in job.plugin_nodes if name not in made]:
        raise CheckError(f"{library} did not make a plugin of {lost[0]}, so it would not run our kernels.")
    with library.building(config, job.arch, bool(plugins)):
        engine = builder.build_serialized_network(network, config)
        require(engine is not None, f"build the engine for {job.arch}")
    return bytes(engine)


class _IdleKernels:
    """Stands in for the kernels during a build, whose timing runs would give them arbitrary bytes as a page table."""

    def enqueuer(self, spec: PluginSpec) -> Enqueue:
        return lambda *arguments: None


def _progress_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        """Phases nest, and each one's steps divide a step of its parent."""

        def __init__(self) -> None:
            super().__init__()
            self.phases: dict[str, list[int]] = {}  # outermost first: [steps done, steps]
            self.reported = 0.0

        def phase_start(self, name: str, parent: str | None, steps: int) -> None:
            self.phases[name] = [0, max(steps, 1)]

        def phase_finish(self, name: str) -> None:
            self.phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            self.phases[name][0] = step + 1
            share = 0.0
            for done, steps in reversed(self.phases.values()):
                share = min((done + share) / steps, 1)
            self.reported = max(self.reported, share)
            print(f"{_PROGRESS}{self.reported}", flush=True)
            return True

    return Monitor()


def _main(folder: Path) -> None:
    try:
        job = serde.decode(BuildJob, (folder / _JOB).read_bytes(), _JOB)
        library = load_library(job.package)
        assert library is not None
        (folder / _ENGINE).write_bytes(build_in_this_process(library, job, folder))
    except Error as error:
        (folder / _FAILURE).write_text(str(error))
        sys.exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
