"""What the frontend's tests share."""

import pytest
import torch

import lmkiln
from lmkiln.compiler.ir.evaluator import evaluate_logits
from lmkiln.compiler.ir.graph import check, op_of
from lmkiln.source import SourceModel
from tests.support import models

CPU = torch.device("cpu")


def graph_of(folder):
    graph = SourceModel.open(str(folder)).graph(False, CPU)
    check(graph, "the frontend")
    return graph


def ops_of(graph):
    return {node.name: op_of(node).label for node in graph}


def assert_matches_transformers(folder):
    graph, oracle = graph_of(folder), models.transformers_model(folder)
    sequences = [models.some_tokens(100), *(models.some_tokens(7, seed) for seed in range(1, 4))]
    logits = evaluate_logits(graph, sequences, CPU)
    errors = [
        models.worst_row_error(x, models.transformers_logits(oracle, s)) for s, x in zip(sequences, logits, strict=True)
    ]
    if any(op_of(node).rounds_activations for node in graph):
        # An activation on the edge between two levels may go either way, and spoils the rest of its sequence.
        assert min(errors) < 1e-5
        assert max(errors) < 3e-2
    else:
        assert max(errors) < 1e-5


def refusal(model, **options):
    with pytest.raises(lmkiln.UsageError) as caught:
        lmkiln.compile(model, model.parent / "out", **{"target": "onnx"} | options)
    assert [path.name for path in model.parent.iterdir()] == [model.name], "it left something behind"
    return str(caught.value)
