"""Imports run one way, and the docs agree with the code's tables."""

import ast
import functools
import graphlib
import re
from collections import defaultdict

import pytest

from lmkiln.compiler.backends.targets import TARGETS
from lmkiln.plugins.cuda.architectures import ARCHITECTURES
from tests.support import ROOT

MAY_IMPORT = {
    "artifacts": set(),
    "plugins": {"artifacts"},
    "compiler": {"artifacts", "plugins"},
    "passes": {"artifacts", "plugins", "compiler"},
    "runtime": {"artifacts", "plugins"},
}


@functools.cache
def imports():
    """For each module, as a tuple of names below `lmkiln`, those that it imports: lazily and for type checking too."""
    paths = {}
    for folder in ("interface", *MAY_IMPORT):
        for path in (ROOT / folder).rglob("*.py"):
            parts = path.relative_to(ROOT).with_suffix("").parts
            paths[tuple(part for part in parts if part not in ("interface", "__init__"))] = path
    found = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "lmkiln":
                source = tuple(node.module.split(".")[1:])
                found[module] |= {(*source, x.name) if (*source, x.name) in paths else source for x in node.names}
    return found


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    imported = {other[0] for module, others in imports().items() if module[:1] == (package,) for other in others}
    assert imported - {package, "errors"} == MAY_IMPORT[package]


def test_there_is_no_cycle_among_modules_or_among_folders():
    siblings = defaultdict(set)  # within each folder, a subfolder counts as one
    for module, others in imports().items():
        for other in others:
            shared = sum(module[:length] == other[:length] for length in range(1, len(module) + 1))
            if shared < min(len(module), len(other)):
                siblings[module[: shared + 1]].add(other[: shared + 1])
    for graph in (imports(), siblings):
        assert list(graphlib.TopologicalSorter(graph).static_order())


def test_the_docs_list_what_each_target_can_do():
    page = (ROOT / "docs" / "targets.md").read_text()
    for name, can in TARGETS.items():
        assert re.search(rf"^\| `{name}` \|.*\| {', '.join(can.dtypes)} \|", page, re.MULTILINE)
    for architecture in ARCHITECTURES.values():
        assert f"| {architecture.name} | {architecture.cards} |" in page
