"""Our kernels as `IPluginV3`s. A plugin holds a `Routine`, and launches it just as the `cuda` executor does."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from lmkiln.artifacts.programs.cuda import ROWS
from lmkiln.errors import CheckError
from lmkiln.plugins.tensorrt.library import Library
from lmkiln.plugins.tensorrt.spec import FIELD, NAMESPACE, PLUGIN_NAMES, PLUGIN_VERSION, PluginSpec

Callback = TypeVar("Callback", bound=Callable[..., Any])
Enqueue = Callable[
    [Sequence[Sequence[int]], Sequence[int], int, int], None
]  # input shapes, addresses, workspace, stream


class Kernels(Protocol):
    def enqueuer(self, spec: PluginSpec) -> Enqueue: ...


class Plugins:
    """One library's plugin creators, and what their plugins share. TensorRT's registry is global, so this is too."""

    def __init__(self, library: Library) -> None:
        self.kernels: weakref.WeakValueDictionary[str, Kernels] = weakref.WeakValueDictionary()
        self._failures: list[BaseException] = []
        creator = _define_creator(library.trt, self)
        self.creators = {name: creator(name) for name in PLUGIN_NAMES}
        for instance in self.creators.values():
            if not library.trt.get_plugin_registry().register_creator(instance, NAMESPACE):
                raise library.failure("register lmkiln's plugins")

    def guard(self, callback: Callback) -> Callback:
        """TensorRT swallows a callback's exception, and may then report success. So it is kept for `raise_failure`."""

        @functools.wraps(callback)
        def guarded(*arguments: Any) -> Any:
            try:
                return callback(*arguments)
            except BaseException as error:
                self._failures.append(error)
                raise

        return cast(Callback, guarded)

    def raise_failure(self) -> None:
        failures, self._failures = self._failures, []
        if failures and not isinstance(failures[0], Exception):
            raise failures[0]
        if failures:
            raise CheckError(f"A TensorRT plugin failed: {failures[0]}") from failures[0]


plugins_of = functools.cache(Plugins)


def _define_creator(trt: Any, plugins: Plugins) -> Any:
    """Defines the plugin and its creator.

    They derive from the library's classes, so cannot exist before it is chosen. The plugin declares no alias between
    a pool and its output, since TensorRT may honour one by copying the pool. The runtime binds both to one address.
    """
    interfaces = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(*interfaces):  # type: ignore[misc]
        def __init__(self, name: str, spec: PluginSpec) -> None:
            for interface in interfaces:
                interface.__init__(self)
            self.plugin_name, self.plugin_version, self.plugin_namespace = name, PLUGIN_VERSION, NAMESPACE
            self.num_outputs = len(spec.typed_as)
            self.name, self.spec = name, spec
            self._enqueue: Enqueue | None = None

        def get_capability_interface(self, capability: Any) -> Any:
            return self

        @plugins.guard
        def clone(self) -> Any:
            return Plugin(self.name, self.spec)

        def attach_to_context(self, context: Any) -> Any:
            return self.clone()

        @plugins.guard
        def get_fields_to_serialize(self) -> Any:
            self._field = np.frombuffer(self.spec.encode(), np.int8)  # the collection only points at it
            return trt.PluginFieldCollection([trt.PluginField(FIELD, self._field, trt.PluginFieldType.INT8)])

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [input_types[index] for index in self.spec.typed_as]

        @plugins.guard
        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Sequence[Any], builder: Any) -> list[Any]:
            index, axis = self.spec.routine.sizes[ROWS]
            shapes = []
            for width in self.spec.routine.outputs.values():
                shapes.append(trt.DimsExprs(2))
                shapes[-1][0], shapes[-1][1] = inputs[index][axis], builder.constant(width)
            return [*shapes, *(trt.DimsExprs(inputs[pool]) for pool in self.spec.pools)]

        @plugins.guard
        def supports_format_combination(self, position: int, tensors: Sequence[Any], inputs: int) -> bool:
            expected = getattr(trt.DataType, self.spec.input_types[(*range(inputs), *self.spec.typed_as)[position]])
            offered = tensors[position].desc
            return bool(offered.type == expected and offered.format == trt.TensorFormat.LINEAR)

        def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
            return 0 if self.spec.is_collective else self.spec.routine.workspace_bytes

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Shapes are read at each launch."""

        def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Shapes are read at each launch."""

        def set_tactic(self, tactic: int) -> None:
            """The routine chooses its own variant."""

        @plugins.guard
        def enqueue(
            self,
            input_descriptors: Sequence[Any],
            output_descriptors: Sequence[Any],
            inputs: Sequence[int],
            outputs: Sequence[int],
            workspace: int,
            stream: int,
        ) -> None:
            results = len(self.spec.routine.outputs)
            if [*outputs[results:]] != [inputs[pool] for pool in self.spec.pools]:
                raise CheckError("TensorRT gave it a copy of a pool, where writes would be lost.")
            if self._enqueue is None:
                if self.spec.kernels not in plugins.kernels:
                    raise CheckError("Its kernels are not loaded. An engine with plugins runs through lmkiln.load.")
                self._enqueue = plugins.kernels[self.spec.kernels].enqueuer(self.spec)
            shapes = [tuple(descriptor.dims) for descriptor in input_descriptors]
            self._enqueue(shapes, [*inputs, *outputs[:results]], workspace, stream)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self, name: str) -> None:
            super().__init__()
            self.name, self.plugin_version, self.plugin_namespace = name, PLUGIN_VERSION, NAMESPACE
            self._blank = blank = np.zeros(0, np.int8)
            self.field_names = trt.PluginFieldCollection([trt.PluginField(FIELD, blank, trt.PluginFieldType.INT8)])

        @plugins.guard
        def create_plugin(self, node: str, fields: Sequence[Any], phase: Any) -> Any:
            [content] = (field.data.tobytes() for field in fields if field.name == FIELD)
            return Plugin(self.name, PluginSpec.decode(content))

    return Creator
