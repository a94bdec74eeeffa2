"""Where requests and replicas go. None of this starts Ray."""

import json
import socket
import sys
from pathlib import Path

import pytest
import yaml
from ray.serve.schema import ServeDeploySchema

import lmkiln
from lmkiln.artifacts.plans import PlanKey
from lmkiln.cli import ray_service
from lmkiln.runtime.fleet import affinity, ingress
from lmkiln.runtime.fleet.cluster import ray_cluster
from lmkiln.runtime.fleet.placement import Placement, place
from lmkiln.runtime.fleet.scale import Scale
from lmkiln.runtime.limits import Limits
from lmkiln.runtime.server.loading import Loading
from tests.support import ROOT

CUDA_2, CUDA_4, ASCEND, ONNX = PLANS = [
    PlanKey("cuda", "sm_90", 2, "float16", 16),
    PlanKey("cuda", "sm_90", 4, "float16", 16),
    PlanKey("ascend", "Ascend910B4", 2, "float16", 16),
    PlanKey("onnx", None, 1, "float32", 16),
]


def keys(**body):
    return affinity.prefix_keys(json.dumps(body).encode())


def shared(first, second):
    seen = affinity.SeenPrefixes()
    seen.add(first)
    return seen.shared_with(second)


@pytest.mark.parametrize("field", ["messages", "input"])
def test_a_chat_begins_its_next_turn_however_short_it_is_and_whatever_else_changes(field):
    first = keys(seed=1, **{field: [{"role": "user", "content": "Hi"}]})
    turns = [{"content": "Hi", "role": "user"}, {"role": "assistant", "content": "Hello"}]
    assert shared(first, keys(**{field: turns}, seed=2)) == len(first) == 1
    assert shared(first, keys(**{field: turns}, tools=[{"name": "f"}])) == 0


@pytest.mark.parametrize("document", ["word " * 520, [123] * 520])
def test_two_questions_share_their_document(document):
    assert shared(keys(prompt=document + document[:1]), keys(prompt=document + document[1:2] * 300)) == 10


@pytest.mark.parametrize("body", [b"", b"{", b"\xff", b"[1]", b'{"messages": []}', b'{"prompt": null}'])
def test_a_body_with_no_prompt_has_no_keys(body):
    assert affinity.prefix_keys(body) == []


def test_a_replica_forgets_the_end_of_its_oldest_prompt_first(monkeypatch):
    monkeypatch.setattr(affinity, "_REMEMBERED_BLOCKS", 5)
    seen = affinity.SeenPrefixes()
    for prompt in ([1, 2, 3], [4, 5, 6]):
        seen.add(prompt)
    assert [seen.shared_with(prompt) for prompt in ([1, 2, 3], [4, 5, 6])] == [2, 3]


@pytest.mark.parametrize(
    ("loads", "matches", "order"),
    [([4, 0, 1], [9, 0, 0], [0, 1, 2]), ([5, 0, 1], [9, 0, 2], [2, 1, 0]), ([79, 60, 80], [1, 0, 5], [0, 1, 2])],
)
def test_the_longest_match_wins_while_load_allows(loads, matches, order):
    assert affinity.ranked(loads, matches) == order


def placed(plans, nodes, replicas=2, **flags):
    unset = dict.fromkeys(("tp", "kv_bits", "template", "device"))
    fixed = {"artifact": Path("a"), "limits": Limits(), "prefix_caching": True, "image_hosts": (), "dtype": "auto"}
    return place(Loading(**fixed | unset | {"target": "auto"} | flags), plans, nodes, replicas)


@pytest.mark.parametrize(
    ("plans", "nodes", "flags", "asked", "room", "target"),
    [
        (PLANS, [{"GPU": 8}, {"GPU": 3}], {}, {"num_gpus": 2}, 5, "auto"),
        (PLANS, [{"GPU": 8}, {"GPU": 3}], {"tp": 4}, {"num_gpus": 4}, 2, "auto"),
        (PLANS, [{"NPU": 4}], {}, {"resources": {"NPU": 2}}, 2, "ascend"),
        (PLANS, [{"GPU": 2}], {"target": "onnx", "device": "cuda"}, {"num_gpus": 1}, 2, "onnx"),
        ([CUDA_4, CUDA_2], [{"CPU": 8}], {}, {"num_gpus": 2}, 0, "auto"),
    ],
)
def test_a_replica_gets_the_cards_of_its_tp_degree(plans, nodes, flags, asked, room, target):
    placement = placed(plans, nodes, **flags)
    assert placement.actor_options().items() >= asked.items()
    assert (placement.fits(nodes), placement.loading.tp, placement.loading.target) == (room, placement.amount, target)


def test_replicas_on_a_cpu_share_its_cores_and_memory_and_say_why_they_are_there(caplog):
    placement = placed(PLANS, [{"CPU": 16, "GPU": 1}, {"CPU": 12}, {}], replicas=4)
    assert (placement.threads, placement.loading.limits.cache_share, placement.loading.target) == (6, 0.4, "onnx")
    assert "Using the CPU, since no node has 2 GPU for cuda-sm_90-tp2" in caplog.text
    with pytest.raises(lmkiln.UsageError, match="has no plan for this --target"):
        placed(PLANS, [{"CPU": 1}], tp=8)


def test_too_few_cards_are_an_error_unless_the_cluster_can_grow(caplog):
    nodes = [{"GPU": 3}]
    placement = Placement(None, "GPU", 2)
    placement.require_room(nodes, 1, can_grow=False)
    with pytest.raises(lmkiln.UsageError, match="room for 1 of the 2 replicas, each with 2 GPU"):
        placement.require_room(nodes, 2, can_grow=False)
    placement.require_room(nodes, 2, can_grow=True)
    assert caplog.text.count("waits for more nodes") == 1


def test_a_wrong_address_and_a_missing_extra_are_named(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(lmkiln.UsageError, match="No Ray cluster answers"), ray_cluster(address):
            pass
    with pytest.raises(lmkiln.UsageError, match="HOST:PORT"), ray_cluster(f"ray://{address}"):
        pass
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(lmkiln.UsageError, match="`ray` extra"), ray_cluster(None):
        pass


def test_the_kuberay_example_is_a_serve_config_with_flags_that_we_take(releases, monkeypatch):
    service = yaml.safe_load((ROOT / "examples" / "rayservice.yaml").read_text())
    [application] = ServeDeploySchema(**yaml.safe_load(service["spec"]["serveConfigV2"])).applications
    assert application.import_path == f"{ray_service.__name__}:application"
    words = application.args["serve"].replace("/artifacts/smol-v1", str(releases[0]))
    monkeypatch.setattr(ingress, "application", lambda *settings: settings)
    loading, scale, options = ray_service.application({"serve": words})
    assert (loading.artifact, scale, options.model_name) == (releases[0], Scale(2, 4), "smol")
    with pytest.raises(lmkiln.UsageError, match="--port has no place here"):
        ray_service.application({"serve": f"{words} --port 1"})
