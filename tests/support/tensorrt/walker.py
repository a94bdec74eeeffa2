"""Stands in for TensorRT's runtime, on cards where no TensorRT both takes plugins and runs.

The "engine" is the very ONNX graph that the backend wrote for TensorRT. Its plugins go through the life that
TensorRT gives them, with the library's own classes and descriptors, and its few standard ops run in torch. A decoder
without plugins runs in ONNX Runtime. Contexts hold their caller to the profiles, and to NVIDIA's rules for CUDA graphs.
"""

import functools
import json
import types

import onnx
import onnx_ir as ir
import onnxruntime
import torch
import torch.nn.functional as F
from onnx_ir.tensor_adapters import to_torch_dtype

from lmkiln.compiler.backends.tensorrt import backend as backend
from lmkiln.plugins.cuda import driver
from lmkiln.plugins.tensorrt import library as libraries
from lmkiln.plugins.tensorrt.builder import ONNX_NAME
from lmkiln.plugins.tensorrt.collectives import tensor_at
from lmkiln.plugins.tensorrt.plugin import plugins_of
from lmkiln.runtime.sessions import tensorrt as executors

STANDARD_OPS = {
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Add": torch.add,
    "Sub": torch.sub,
    "Min": torch.minimum,
    "Max": torch.maximum,
    "Equal": torch.eq,
    "Where": torch.where,
    "GreaterOrEqual": torch.ge,
    "Unsqueeze": lambda x, axes: functools.reduce(torch.unsqueeze, axes.tolist(), x),
    "Cos": torch.cos,
    "Sin": torch.sin,
    "ReduceSum": lambda x, axes, keepdims: x.sum(axes.tolist(), keepdim=bool(keepdims)),
    "Mul": torch.mul,
    "Div": torch.div,
    "Pow": torch.pow,
    "Sqrt": torch.sqrt,
    "Sigmoid": torch.sigmoid,
    "Gather": lambda table, rows, axis=0: table.index_select(axis, rows.to(table.device).flatten()).unflatten(
        axis, rows.shape
    ),
    "Cast": lambda x, to: x.to(to_torch_dtype(ir.DataType(to))),
    "Gemm": lambda x, weight, bias=None, *, transB: F.linear(x, weight if transB else weight.T, bias),
    "ReduceMean": lambda x, axes: x.mean(axes.tolist(), keepdim=True),
    "Split": lambda x, widths, axis: x.split(widths.tolist(), axis),
    "Reshape": lambda x, shape: x.reshape([x.shape[i] if n == 0 else n for i, n in enumerate(shape.tolist())]),
    "Transpose": lambda x, perm: x.permute(*perm),
    "Pad": lambda x, pads: F.pad(x, pads.view(2, -1).T.flip(0).flatten().tolist()),
    "Slice": lambda x, start, end, axis: x.narrow(int(axis), int(start), int(end - start)),
    "MatMul": torch.matmul,
    "Softmax": lambda x, axis: x.softmax(axis),
    "Gelu": F.gelu,
    "Tanh": torch.tanh,
    "LayerNormalization": lambda x, gain, bias, epsilon: F.layer_norm(x, gain.shape, gain, bias, epsilon),
}


class WalkingLibrary(libraries.TensorRTRTX):
    def __init__(self, real):
        runtime = types.SimpleNamespace(deserialize_cuda_engine=lambda content: Engine(self, content))
        registry = types.SimpleNamespace(register_creator=lambda creator, namespace: True)
        trt = vars(real.trt) | {"Runtime": lambda logger: runtime, "get_plugin_registry": lambda: registry}
        super().__init__(types.SimpleNamespace(**trt))

    def contexts(self, engine, cache_name):
        return types.SimpleNamespace(create=functools.partial(Context, engine), save_cache=lambda: None)


def install(monkeypatch, real):
    library = WalkingLibrary(real)
    monkeypatch.setattr(libraries, "library_that_builds", lambda *arguments: library)
    monkeypatch.setattr(backend, "build_engine", _build)
    monkeypatch.setattr(executors, "load_library", lambda package: library)
    return library


def _build(library, job, folder, progress):
    model = onnx.load(folder / ONNX_NAME)
    model.doc_string = json.dumps(job.profiles)
    return model.SerializeToString()


class Engine:
    def __init__(self, library, content):
        self.trt = trt = library.trt
        model = ir.from_proto(onnx.load_from_string(content))
        self.graph, self.profiles, self._content = model.graph, json.loads(model.doc_string), content
        self.plugins = {}
        for node in (node for node in self.graph if node.domain):
            creator = plugins_of(library).creators[node.op_type]
            assert node.attributes["plugin_namespace"].value == creator.plugin_namespace
            assert node.attributes["plugin_version"].value == creator.plugin_version
            data = {field.name: node.attributes[field.name].value.numpy() for field in creator.field_names}
            fields = trt.PluginFieldCollection(
                [trt.PluginField(*item, trt.PluginFieldType.INT8) for item in data.items()]
            )
            built = creator.create_plugin(node.name, fields, trt.TensorRTPhase.BUILD)
            self.plugins[node] = creator.create_plugin(
                node.name, built.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME
            )

    def get_tensor_profile_shape(self, name, profile):
        return self.profiles[profile][name]

    @functools.cached_property
    def whole(self):
        """What runs a decoder without plugins."""
        if not any("slabs" in value.shape for value in self.graph.inputs):
            return None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")  # or it rounds to int8
        return onnxruntime.InferenceSession(self._content, options)


class Context:
    def __init__(self, engine, for_capture):
        self.engine, self.trt, self.graph = engine, engine.trt, engine.graph
        self.for_capture, self.rehearsed, self.profile = for_capture, False, 0
        self.plugins = {node: plugin.clone().attach_to_context(None) for node, plugin in engine.plugins.items()}
        self.shapes, self.addresses = {}, {}
        self.constants = {}
        for value in () if engine.whole else self.graph.initializers.values():
            constant = torch.from_numpy(value.const_value.numpy().copy())
            self.constants[value] = constant.to(driver.current_device()) if constant.dtype != torch.int64 else constant

    def get_tensor_shape(self, name):
        return self.shapes.get(name, ())

    def set_optimization_profile_async(self, profile, stream):
        self._change()
        self.shapes, self.profile = {}, profile
        return profile < len(self.engine.profiles)

    def set_input_shape(self, name, shape):
        self._change()
        [declared] = (value.shape for value in self.graph.inputs if value.name == name)
        least, _, most = self.engine.profiles[self.profile].get(name, [declared] * 3)
        self.shapes[name] = tuple(shape)
        return all(low <= size <= high for low, size, high in zip(least, shape, most, strict=True))

    def set_tensor_address(self, name, address):
        self._change()
        self.addresses[name] = address
        return name in [value.name for value in (*self.graph.inputs, *self.graph.outputs)]

    def update_device_memory_size_for_shapes(self):
        self._change()
        assert self.shapes.keys() == {value.name for value in self.graph.inputs}
        return max((plugin.get_workspace_size([], []) for plugin in self.plugins.values()), default=0) + 256

    def set_device_memory(self, address, size):
        self._change()
        self.workspace = tensor_at(address, (size,), torch.uint8)

    def execute_async_v3(self, stream):
        self.rehearsed = True
        if self.engine.whole:
            return self._run_whole()
        with torch.cuda.stream(torch.cuda.ExternalStream(stream) if stream else None):
            values = self.constants | {
                value: self._bound(value, self.shapes[value.name]) for value in self.graph.inputs
            }
            for node in self.graph:
                inputs = [values[value] for value in node.inputs]
                if node in self.plugins:
                    outputs = self._enqueue(node, inputs, stream)
                else:
                    outputs = STANDARD_OPS[node.op_type](*inputs, **{a.name: a.value for a in node.attributes.values()})
                values |= zip(node.outputs, [outputs] if torch.is_tensor(outputs) else outputs, strict=True)
            for result in self.graph.outputs:
                if not result.name.endswith(".in_place"):
                    self._bound(result, values[result].shape).copy_(values[result])
        return True

    def _change(self):
        assert not (self.for_capture and self.rehearsed), "a graph's context was changed in its capture, or after it"

    def _run_whole(self):
        feeds = {value.name: self._bound(value, self.shapes[value.name]).numpy() for value in self.graph.inputs}
        for value, result in zip(self.graph.outputs, self.engine.whole.run(None, feeds), strict=True):
            self._bound(value, result.shape).copy_(torch.from_numpy(result))
        return True

    def _bound(self, value, shape):
        return tensor_at(self.addresses[value.name], shape, to_torch_dtype(value.dtype))

    def _enqueue(self, node, inputs, stream):
        plugin, outputs = self.plugins[node], []
        for index, value in enumerate(node.outputs):
            if index >= len(plugin.spec.routine.outputs):  # a pool, at whatever address the runtime gave for it
                outputs.append(self._bound(value, inputs[plugin.spec.typed_as[index]].shape))
            else:
                width = list(plugin.spec.routine.outputs.values())[index]
                outputs.append(inputs[0].new_full((len(inputs[0]), width), torch.nan))
        self.workspace.fill_(0xFF)
        descriptors = [[self._describe(x) for x in tensors] for tensors in (inputs, outputs)]
        plugin.on_shape_change(*descriptors)
        try:
            addresses = [[x.data_ptr() for x in tensors] for tensors in (inputs, outputs)]
            plugin.enqueue(*descriptors, *addresses, self.workspace.data_ptr(), stream)
        except Exception:  # as TensorRT does
            pass
        return outputs

    def _describe(self, tensor):
        descriptor, types = self.trt.PluginTensorDesc(), self.trt.DataType
        descriptor.dims, descriptor.format = self.trt.Dims(tensor.shape), self.trt.TensorFormat.LINEAR
        names = {torch.float32: "FLOAT", torch.float16: "HALF", torch.bfloat16: "BF16", torch.int32: "INT32"}
        descriptor.type = getattr(types, names[tensor.dtype])
        return descriptor
