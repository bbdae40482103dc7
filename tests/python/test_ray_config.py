"""`nodeferry ray-config`, read by Ray's own parser and schema."""

import json

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from hosts import LOCAL
from launcher import COMPONENTS, ray_config

pytestmark = pytest.mark.oldest

# Text that YAML 1.1, which Ray reads, takes for something else unless it is quoted.
AWKWARD = [
    "on",
    "no",
    "0755",
    "1:30",
    "1e3",
    "1_000",
    "2026-01-01",
    "~",
    "=",
    "<<",
    "a\tb\n c",
    "é",
]


def test_the_yaml_is_complete_for_ray_and_works_from_any_folder(tmp_path):
    (tmp_path / "mine.wasm").write_bytes((COMPONENTS / "live.wasm").read_bytes())
    node = {"command": [*AWKWARD, {"$env": "WORD"}]}
    config = LOCAL | {
        "node_types": {"worker": {"count": 4, "config": node}},
        "sync": {"out": {"from": "*:out", "to": "./out", "policy": {"plugin": "./mine.wasm"}}},
        "credentials": {
            "near": {"file": "token", "hosts": ["a.test"]},
            "home": {"file": "~/token", "hosts": ["a.test"]},
        },
    }
    flags = ["--head-credential=near", "-o", "cluster.yaml"]
    ended = ray_config(tmp_path, config, *flags, variables={"WORD": "word"})
    for note in ("type worker offers", "credential home is not sent", "the text of $env WORD"):
        assert note in ended.stderr
    written = yaml.safe_load((tmp_path / "cluster.yaml").read_text())
    validate_config(prepare_config(written))

    types = written["available_node_types"]
    assert [types[name]["max_workers"] for name in ("head", "worker")] == [0, 4]
    assert types["head"]["node_config"] == {"command": [*AWKWARD, "word"]}
    inner = written["provider"]["nodeferry"]
    assert inner["sync"]["out"]["to"] == "./out"
    assert inner["sync"]["out"]["policy"]["plugin"] == str(tmp_path / "mine.wasm")
    assert [each["file"] for each in inner["credentials"].values()] == [
        f"{tmp_path}/token",
        "~/token",
    ]

    printed = ray_config(tmp_path, config, flags[0], variables={"WORD": "word"}).stdout
    as_json = ray_config(tmp_path, config, flags[0], "--json", variables={"WORD": "word"}).stdout
    assert yaml.safe_load(printed) == json.loads(as_json) == written
    again = ray_config(tmp_path, config, *flags, variables={"WORD": "other"})
    assert again.returncode == 2 and "may hold your edits" in again.stderr


def test_the_example_needs_no_edit(tmp_path):
    example = yaml.safe_load((COMPONENTS.parents[1] / "examples/ray/nodeferry.yaml").read_text())
    ended = ray_config(tmp_path, example, "--namespace=research")
    assert ended.stderr == ""
    written = yaml.safe_load(ended.stdout)
    validate_config(prepare_config(written))
    assert written["provider"]["namespace"] == "research" and written["max_workers"] == 10


MISSPELT = {"from": "*:out", "to": "out", "policy": {"plugin": "live", "config": {"debonce": 1}}}
EC2 = {"provider": {"plugin": "ec2", "config": {"region": "a", "endpoint": "http://127.0.0.1:1"}}}


@pytest.mark.parametrize(
    ("change", "flags", "fault"),
    [
        ({"node_types": {"a": {}, "b": {}}}, [], "pass --head with one of [a, b]"),
        ({}, ["--head=absent"], "there is no node type absent"),
        ({}, ["--head-credential=absent"], "there is no credential absent"),
        ({"sync": {"out": MISSPELT}}, [], "job out: plugin live: config: unknown key `debonce`"),
        (EC2, ["--head-credential=aws"], "Give the head a role"),
        ({"provider": {"plugin": "kubernetes", "config": {"selector": ""}}}, [], "only adopts"),
    ],
)
def test_a_config_that_ray_could_not_use_is_refused(tmp_path, change, flags, fault):
    ended = ray_config(tmp_path, LOCAL | change, *flags)
    assert (ended.returncode, ended.stdout) == (2, "") and fault in ended.stderr
