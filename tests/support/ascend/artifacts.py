"""Reading what a compile has left."""

import json


def graphs_in(folder):
    found = sorted(folder.rglob("*.air"))
    assert found
    return found


def plan_ops(folder):
    return json.loads((folder / "manifest.json").read_text())["plans"][0]["ops"]


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
