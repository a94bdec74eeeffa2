"""Cuts a rank's ONNX model at its collectives, which ONNX Runtime cannot run, into models that it can."""

from dataclasses import dataclass

import onnx

from lmkiln.artifacts.plans import ALL_GATHER, ALL_REDUCE


@dataclass(frozen=True)
class Exchange:
    source: str
    result: str
    widths: tuple[int, ...]  # of an all-gather; an all-reduce has none


@dataclass(frozen=True)
class Segment:
    model: bytes
    weights: tuple[str, ...]  # its initializers
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    activations: dict[str, tuple[str, int]]  # those outputs that are not the plan's: the name of their rows, and width
    spent: tuple[str, ...]  # the inputs that no later stage reads
    exchange: Exchange | None  # what follows it


def split_at_collectives(content: bytes) -> list[Segment]:
    """Values with a declared type pass from stage to stage. Others, such as masks, are made again where needed."""
    model = onnx.load_from_string(content)
    graph, nodes = model.graph, list(model.graph.node)
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    declared = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output) if v.name not in initializers}
    maker = {name: index for index, node in enumerate(nodes) for name in node.output}
    ends = [index for index, node in enumerate(nodes) if node.op_type in (ALL_REDUCE, ALL_GATHER)]
    finals = {value.name for value in graph.output}

    segments, wanted = [], set(finals)
    for start, end in reversed(list(zip([0, *(end + 1 for end in ends)], [*ends, len(nodes)], strict=True))):
        exchange = _exchange(nodes[end]) if end < len(nodes) else None
        wanted |= {exchange.source} if exchange else set()
        outputs = [name for node in nodes[start:end] for name in node.output if name in wanted]
        if not outputs and not exchange:  # the plan ends with a collective
            continue
        seen, pending, kept, inputs = set(outputs), list(outputs), set(), []
        while pending:
            if (name := pending.pop()) in declared and maker.get(name, -1) < start:
                inputs.append(name)
            elif name in maker:
                kept.add(maker[name])
                pending += (fresh := sorted(set(nodes[maker[name]].input) - seen))
                seen.update(fresh)
        spent = tuple(name for name in inputs if name not in wanted)
        wanted.update(inputs)
        weights = tuple(sorted(seen & initializers.keys()))
        part = onnx.helper.make_graph(
            [nodes[index] for index in sorted(kept)],
            graph.name,
            [declared[name] for name in inputs],
            [declared[name] for name in outputs],
            [initializers[name] for name in weights],
        )
        piece = onnx.helper.make_model(part, opset_imports=model.opset_import, ir_version=model.ir_version)
        activations = {name: _shape(declared[name]) for name in outputs if name not in finals}
        segments.append(
            Segment(piece.SerializeToString(), weights, tuple(inputs), tuple(outputs), activations, spent, exchange)
        )
    return segments[::-1]


def _exchange(node: onnx.NodeProto) -> Exchange:
    return Exchange(node.input[0], node.output[0], tuple(width for each in node.attribute for width in each.ints))


def _shape(value: onnx.ValueInfoProto) -> tuple[str, int]:
    rows, width = value.type.tensor_type.shape.dim
    return rows.dim_param, width.dim_value
