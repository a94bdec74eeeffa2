"""Small helpers for tests of passes."""

import torch

from lmkiln.compiler.ir.evaluator import evaluate_logits
from lmkiln.source import SourceModel
from tests.support import models

CPU = torch.device("cpu")


def quietly(share):
    assert 0 <= share <= 1


def graph_of(folder):
    return SourceModel.open(str(folder)).graph(False, CPU)


def logits_of(graph):
    return next(evaluate_logits(graph, [models.some_tokens(40)], CPU))


def node_named(graph, name):
    return next(node for node in graph if node.name == name)
