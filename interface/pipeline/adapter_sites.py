"""Finds where adapters go in an artifact's graph, and what quantising did to the weights there."""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import onnx_ir as ir
import safetensors.torch
import torch
from torch import Tensor

from lmkiln.artifacts.adapter_slots import Basis
from lmkiln.artifacts.folds import FOLDS_FILE, INPUT_SCALES, OUTPUT_ORDER, OUTPUT_SCALES
from lmkiln.artifacts.plans import AdapterSite
from lmkiln.artifacts.reader import Artifact
from lmkiln.artifacts.writer import SOURCE_CONFIG_FILE
from lmkiln.compiler.frontend.checkpoint.loader import RandomCheckpoint
from lmkiln.compiler.frontend.models.builder import MODULES
from lmkiln.compiler.frontend.models.config import parse_config
from lmkiln.compiler.frontend.models.decoder import build_decoder
from lmkiln.compiler.ir.graph import inputs_of, name_of, nodes_of, shape_of, weight_of
from lmkiln.compiler.ir.ops import Linear
from lmkiln.errors import UsageError


def recorded_config(artifact: Artifact) -> dict[str, Any]:
    if SOURCE_CONFIG_FILE not in artifact.manifest.files:
        raise UsageError(
            f"{artifact.folder} does not record how its weights were scaled, which --lora-rank needs. "
            "Compile the model again."
        )
    config: dict[str, Any] = json.loads(artifact.read(SOURCE_CONFIG_FILE))
    return config


def find_sites(graph: ir.Graph, config: dict[str, Any]) -> dict[str, AdapterSite]:
    """The layers' own linears. A mixture's experts and routers are left out, as the embedding and the head are.

    The frontend alone knows which modules each stacks, so it is run again, on shapes.
    """
    unquantised = parse_config(config | {"quantization_config": None, "compression_config": None})
    stacks = build_decoder(unquantised, RandomCheckpoint(torch.float32, torch.device("cpu"))).meta[MODULES]
    inputs = {name_of(node): shape_of(inputs_of(node)[0])[1] for node, _ in nodes_of(graph, Linear)}
    sites = {}
    for name, modules in stacks.items():
        apart = {f"{name}.{index}": dict([module]) for index, module in enumerate(modules.items())}
        for site, held in ({name: modules} | apart).items():  # modules of different formats are not stacked
            if site in inputs:
                sites[site] = AdapterSite(held, inputs[site])
    return sites


def encode_basis(
    graph: ir.Graph, sites: Mapping[str, AdapterSite], files: Container[str], read: Callable[[str], bytes]
) -> bytes:
    folds = safetensors.torch.load(read(FOLDS_FILE)) if FOLDS_FILE in files else {}
    fields = ((name, basis._asdict()) for name, basis in _bases(graph, sites, folds))
    return safetensors.torch.save({f"{name}.{key}": x.clone() for name, basis in fields for key, x in basis.items()})


def _bases(
    graph: ir.Graph, sites: Mapping[str, AdapterSite], folds: Mapping[str, Tensor]
) -> Iterator[tuple[str, Basis]]:
    for name, site in sites.items():
        rows = torch.arange(sum(site.modules.values()))
        stack, _, index = name.rpartition(".")
        if index.isdigit() and (order := folds.get(f"{stack}.{OUTPUT_ORDER}")) is not None:
            first = sum(sum(sites[f"{stack}.{earlier}"].modules.values()) for earlier in range(int(index)))
            rows = order[first : first + len(rows)] - first
        yield (
            name,
            Basis(
                rows=folds.get(f"{name}.{OUTPUT_ORDER}", rows).int(),
                row_scales=1 / folds.get(f"{name}.{OUTPUT_SCALES}", torch.ones(len(rows))),
                columns=_input_order(graph, name, site.inputs, folds).int(),
                column_scales=folds.get(f"{name}.{INPUT_SCALES}", torch.ones(site.inputs)),
            ),
        )


def _input_order(graph: ir.Graph, name: str, inputs: int, folds: Mapping[str, Tensor]) -> Tensor:
    """GPTQ's act-order. A linear's input is permuted to it, but an MLP's gate and up make theirs in that order."""
    if order := graph.initializers.get(f"{name}.order"):
        return weight_of(order).load()
    made_in = folds.get(f"{name.removesuffix('down')}gate_up.{OUTPUT_ORDER}") if name.endswith("down") else None
    return torch.arange(inputs) if made_in is None else made_in[:inputs]
