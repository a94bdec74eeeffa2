"""Imports run one way, and the docs agree with the capability table."""

import re

import pytest

from lmkiln.compiler.backends.targets import TARGETS
from lmkiln.plugins.cuda.architectures import ARCHITECTURES
from tests.support import ROOT

MAY_IMPORT = {
    "artifacts": set(),
    "plugins": {"artifacts"},
    "compiler": {"artifacts", "plugins"},
    "passes": {"artifacts", "compiler"},
    "runtime": {"artifacts", "plugins"},
}


@pytest.mark.parametrize("package", MAY_IMPORT)
def test_imports_run_one_way(package):
    sources = "".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
    imported = set(re.findall(r"(?:from|import) lmkiln(?:\.| import )(\w+)", sources))
    assert imported - {package, "errors"} == MAY_IMPORT[package]


def test_the_docs_list_what_each_target_can_do():
    page = (ROOT / "docs" / "targets.md").read_text()
    for name, can in TARGETS.items():
        assert re.search(rf"^\| `{name}` \|.*\| {', '.join(can.dtypes)} \|", page, re.MULTILINE)
    for architecture in ARCHITECTURES.values():
        assert f"| {architecture.name} | {architecture.cards} |" in page
