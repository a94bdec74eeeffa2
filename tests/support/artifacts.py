"""Looking into artifacts."""

from lmkiln.artifacts.reader import Artifact


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def plans_of(folder):
    return [str(plan.key) for plan in Artifact(folder).manifest.plans]
