"""Runs a `Routine` on device addresses. The `cuda` executor and the TensorRT plugins both launch through this."""

import ctypes
from collections.abc import Callable, Sequence

from torch import Tensor

from lmkiln.artifacts.programs.cuda import NULL, PROCESSORS, ROWS, WORKSPACE, Launch, Routine, Variant
from lmkiln.plugins.cuda import driver


class Launcher:
    """A routine with its cubins loaded."""

    def __init__(self, routine: Routine, read_cubin: Callable[[str], bytes]) -> None:
        self.routine = routine
        self._operands = (*routine.inputs, *routine.outputs)
        self._processors = driver.processor_count()
        launches = {launch.cubin: launch for variant in routine.variants for launch in variant.launches}
        self._kernels = {cubin: driver.Kernel(read_cubin(cubin), launch) for cubin, launch in launches.items()}

    def sizes(self, input_shapes: Sequence[Sequence[int]]) -> dict[str, int]:
        return {name: input_shapes[index][axis] for name, (index, axis) in self.routine.sizes.items()}

    def call(self, inputs: Sequence[Tensor], workspace: Tensor, stream: int) -> list[Tensor]:
        """`run` on tensors. The outputs are new, and have the workspace's type."""
        sizes = self.sizes([x.shape for x in inputs])
        outputs = [workspace.new_empty(sizes[ROWS], width) for width in self.routine.outputs.values()]
        self.run([x.data_ptr() for x in (*inputs, *outputs)], sizes, workspace.data_ptr(), stream)
        return outputs

    def run(self, addresses: Sequence[int], sizes: dict[str, int], workspace: int, stream: int) -> Variant:
        """`addresses` are the inputs', then the outputs'. The workspace's counters must be zero, and are left so."""
        values = dict(zip(self._operands, addresses, strict=True))
        values |= {**sizes, PROCESSORS: self._processors, WORKSPACE: workspace, NULL: 0}
        variant = self.routine.variant_for(sizes)
        values |= {name: workspace + offset for name, offset in variant.scratch.items()}
        for launch in variant.launches:
            self._launch(launch, values, stream)
        return variant

    def _launch(self, launch: Launch, values: dict[str, int], stream: int) -> None:
        # An int parameter reads the low half of its 64-bit slot.
        arguments = [
            driver.tensor_map(values[name], boxes.rows.evaluate(values), boxes.columns, boxes.box_rows)
            if (boxes := launch.tensor_maps.get(name))
            else ctypes.c_uint64(values[name])
            for name in launch.arguments
        ]
        parameters = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        grid = (*[extent.evaluate(values) for extent in launch.grid], 1, 1)[:3]
        self._kernels[launch.cubin].launch(grid, parameters, stream)
