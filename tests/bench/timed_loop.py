"""Runs where Ray is installed, for autoscaler.py: `timed_loop.py NAMESPACE NODES RUNS <POD`.

It records what one real loop of each autoscaler asks of the provider, and times those calls alone.
The pods are never scheduled, and are only said to run.
"""

import base64
import json
import os
import ssl
import statistics
import sys
import time
from collections.abc import Callable
from http.client import HTTPSConnection
from pathlib import Path
from unittest.mock import Mock, patch

import yaml
from nodeferry.ray import NodeProvider
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.util import hash_launch_conf
from ray.autoscaler.v2.instance_manager.node_provider import NodeProviderAdapter

RESOURCES = {"CPU": 1}


class ApiServer:
    def __init__(self, namespace: str) -> None:
        config = yaml.safe_load(Path(os.environ["KUBECONFIG"]).read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
        trust = ssl.create_default_context(cadata=authority)
        self.connection = HTTPSConnection(cluster["server"].split("//")[1], context=trust)
        self.headers = {"Authorization": f"Bearer {user['token']}"}
        self.headers["Content-Type"] = "application/merge-patch+json"
        self.pods = f"/api/v1/namespaces/{namespace}/pods"

    def ask(self, method: str, path: str, body: object = None) -> None:
        self.connection.request(method, self.pods + path, body and json.dumps(body), self.headers)
        reply = self.connection.getresponse()
        if not reply.read() or reply.status != 200:
            sys.exit(f"the API server answered {reply.status}")

    def say_running(self, pod: str, address: str) -> None:
        container = {"name": "ray-worker", "state": {"running": {}}, "ready": True}
        status = {"phase": "Running", "podIP": address, "podIPs": [{"ip": address}]}
        self.ask("PATCH", f"/{pod}/status", {"status": status | {"containerStatuses": [container]}})

    def list(self) -> None:
        """In one page, and unparsed."""
        self.ask("GET", "?labelSelector=nodeferry.dev/cluster%3Dloop")


def steady_autoscaler(server: ApiServer, namespace: str, count: int) -> StandardAutoscaler:
    pod = json.load(sys.stdin)
    nodeferry = {"provider": {"plugin": "kubernetes", "config": {"namespace": namespace}}}
    workers = {"node_config": pod, "resources": RESOURCES, "max_workers": count}
    config = {
        "cluster_name": "loop",
        "provider": {
            "type": "external",
            "module": "nodeferry.ray.NodeProvider",
            "nodeferry": nodeferry,
        },
        "available_node_types": {"head": workers | {"max_workers": 0}, "worker": workers},
        "head_node_type": "head",
        "max_workers": count,
        "idle_timeout_minutes": 60,
        **{key: {} for key in ("auth", "file_mounts")},
        **{key: [] for key in ("cluster_synced_files", "worker_setup_commands")},
        "worker_start_ray_commands": [],
    }
    metrics = LoadMetrics()
    autoscaler = StandardAutoscaler(lambda: config, metrics, None, "loop", update_interval_s=0)
    ids = []
    for kind, size in [("head", 1), ("worker", count - 1)]:
        tags = {"ray-node-type": kind, "ray-user-node-type": kind, "ray-node-status": "up-to-date"}
        tags["ray-node-name"] = f"ray-loop-{kind}"
        tags["ray-launch-config"] = hash_launch_conf(pod, {})
        tags["ray-runtime-config"] = autoscaler.runtime_hash
        tags["ray-file-mounts-contents"] = autoscaler.file_mounts_contents_hash
        for done in range(0, size, 50):
            ids += autoscaler.provider.create_node(pod, tags, min(50, size - done))
    addresses = [f"198.18.{number // 250}.{number % 250 + 1}" for number in range(count)]
    for id, address in zip(ids, addresses, strict=True):
        server.say_running(id, address)
    for address in addresses:
        metrics.update(address, address.encode(), RESOURCES, RESOURCES, 0)
    return autoscaler


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure(
    provider: NodeProvider, loop: Callable[[NodeProvider], object], server: ApiServer, runs: int
) -> object:
    recorder, api = Mock(wraps=provider), provider._cluster._api
    with patch.object(api, "call", wraps=api.call) as calls:
        loop(recorder)
    asked = [(getattr(provider, name), *rest) for name, *rest in recorder.method_calls]
    recorder.reset_mock()

    def replay() -> None:
        for method, arguments, keywords in asked:
            method(*arguments, **keywords)

    pairs = [(seconds(replay), seconds(server.list)) for _ in range(runs)]
    whole, backend = map(statistics.median, zip(*pairs, strict=True))
    counts = {"asked": len(asked), "calls": calls.call_count}
    return counts | {"whole": whole, "backend": backend, "added": max(0, whole - backend)}


def main(namespace: str, count: int, runs: int) -> None:
    server = ApiServer(namespace)
    autoscaler = steady_autoscaler(server, namespace, count)
    provider = autoscaler.provider

    def first(asked: NodeProvider) -> None:
        autoscaler.provider = autoscaler.resource_demand_scheduler.provider = asked
        autoscaler._update()
        autoscaler.provider = provider
        nodes = autoscaler.non_terminated_nodes.all_node_ids
        if len(nodes) != count or any(autoscaler.should_update(id).node_id for id in nodes):
            sys.exit("the first autoscaler did not find a steady cluster")

    def second(asked: NodeProvider) -> None:
        nodes = NodeProviderAdapter(asked, Mock()).get_non_terminated()
        if sum(node.is_running for node in nodes.values()) != count:
            sys.exit("the second autoscaler did not find every node running")

    # Once in its life, the provider asks what the plugin can do.
    first(provider)
    loops = {"v1": first, "v2": second}
    print(json.dumps({name: measure(provider, loop, server, runs) for name, loop in loops.items()}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
