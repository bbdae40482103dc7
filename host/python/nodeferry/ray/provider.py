"""Ray's node provider, on any nodeferry provider."""

from __future__ import annotations

import copy
import logging
import math
import shlex
import sys
import time
import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlencode

import click
from ray.autoscaler import node_provider
from ray.autoscaler.command_runner import CommandRunnerInterface
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.tags import (
    NODE_KIND_HEAD,
    TAG_RAY_NODE_KIND,
    TAG_RAY_RUNTIME_CONFIG,
    TAG_RAY_USER_NODE_TYPE,
)

from .._http import segment
from ..cluster import _flush_failures
from ..errors import Error, NotFoundError, UnavailableError, UsageError
from . import _head, _rescue
from ._runner import Runner
from ._settings import Settings, inert
from ._snapshot import Record, Snapshot

# Ray's autoscaler logs only what is under its own name.
_log = logging.getLogger("ray.nodeferry")
# How long to wait out an outage. The first autoscaler exits on the sixth error of its life.
_HEAD_PATIENCE, _USER_PATIENCE = 600, 10


class NodeProvider(node_provider.NodeProvider):
    """For `provider: {type: external, module: nodeferry.ray.NodeProvider}`.

    `nodeferry ray-config` writes the rest. Only a list asks the provider: all that Ray then asks
    about single nodes is answered from that list, and from this instance's own changes.
    """

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._settings = Settings.of(provider_config, cluster_name)
        self._cluster = self._settings.open()
        self._snapshot = Snapshot()
        self._watch = _head.Watch(self._settings)
        self._is_autoscaler = False
        self._torn_down: set[str] = set()
        self._has_flushed_head = False

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: dict[str, Any]) -> dict[str, Any]:
        config = copy.deepcopy(cluster_config)
        completed = _complete(config)["node_types"]
        for name, node_type in config["available_node_types"].items():
            found = {
                key: math.floor(amount) for key, amount in completed[name]["resources"].items()
            }
            node_type["resources"] = found | (node_type.get("resources") or {})
        return config

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        config = copy.deepcopy(cluster_config)
        if (config.get("docker") or {}).get("container_name"):
            raise UsageError(
                "nodeferry does not start Docker containers. Take out `docker`, and for one that "
                "runs already, set the provider's `container`"
            )
        completed = _complete(config)
        for name, node_type in config["available_node_types"].items():
            node_type["node_config"] = completed["node_types"][name]["config"]
        if not config["provider"].get("on_head"):
            config["provider"]["nodeferry"]["provider"]["config"] = inert(completed["config"])
        commands = config.setdefault("head_start_ray_commands", [])
        if not any(_head.CHECK in command for command in commands):
            commands.insert(0, _head.CHECK)
        return config

    def prepare_for_head_node(self, cluster_config: dict[str, Any]) -> dict[str, Any]:
        block = self._settings.head_block(cluster_config["provider"])
        # Ray has merged `setup_commands` into the workers', and would do so again on the head.
        return {**cluster_config, "provider": block, "setup_commands": []}

    def is_readonly(self) -> bool:
        return bool(self._plugin["read_only"])

    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        # Each of Ray's commands asks for one kind of node. Only an autoscaler asks for all.
        if self._settings.on_head and not tag_filters:
            self._is_autoscaler = True
            self._watch.keep_running()
        return [node["id"] for node in self._living(tag_filters)]

    def nodes_for_teardown(self, tag_filters: dict[str, str]) -> list[str]:
        """With those that ended by themselves, once: a provider may list them for a long time."""
        return [
            node["id"]
            for node in self._list(tag_filters, "?terminated=true")
            if node["state"] != "terminated" or node["id"] not in self._torn_down
        ]

    def is_running(self, node_id: str) -> bool:
        return bool(self._node(node_id)["state"] == "running")

    def is_terminated(self, node_id: str) -> bool:
        return bool(self._node(node_id)["state"] == "terminated")

    def node_tags(self, node_id: str) -> dict[str, str]:
        # Here and in `internal_ip`, a call is saved: the first autoscaler makes 22 for each node.
        tags: dict[str, str] = (self._snapshot.nodes.get(node_id) or self._node(node_id))["tags"]
        return tags.copy()

    def internal_ip(self, node_id: str) -> Any:
        """None while the node has no address, as in Ray's own providers."""
        node = self._snapshot.nodes.get(node_id) or self._node(node_id)
        addresses = node["internal_addresses"]
        # A pod on its machine's network has no address of its own.
        if not addresses and node["state"] == "running":
            addresses = node["host_addresses"] or node["external_addresses"]
        return addresses[0] if addresses else None

    def external_ip(self, node_id: str) -> Any:
        """The internal one, for a node that has no other."""
        addresses = self._node(node_id)["external_addresses"]
        return addresses[0] if addresses else self.internal_ip(node_id)

    def get_node_id(self, ip_address: str, use_internal_ip: bool = False) -> str:
        """Never from a cache, since an address passes from one node to the next."""
        try:
            node = self._call("GET", f"/nodes/{segment(ip_address)}")
        except (NotFoundError, UsageError) as error:
            raise ValueError(str(error)) from error
        return str(node["id"])

    def create_node(
        self, node_config: dict[str, Any], tags: dict[str, str], count: int
    ) -> dict[str, Any]:
        return self.create_node_with_resources_and_labels(node_config, tags, count, {}, {})

    def create_node_with_resources_and_labels(
        self,
        node_config: dict[str, Any],
        tags: dict[str, str],
        count: int,
        resources: dict[str, float],
        labels: dict[str, str],
    ) -> dict[str, Any]:
        launch = {
            "type": tags.get(TAG_RAY_USER_NODE_TYPE),
            "config": node_config,
            "tags": tags,
            "count": count,
            "resources": resources,
            "labels": labels,
            # Ray's own id for a request is shared by several launches.
            "idempotency_key": uuid.uuid4().hex,
        }
        try:
            nodes = self._call("POST", "/nodes", launch)
        except Error as error:
            category = error.category or type(error).__name__
            raise NodeLaunchException(category, str(error), sys.exc_info()) from error
        self._snapshot.add(nodes)
        return {node["id"]: copy.deepcopy(node) for node in nodes}

    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        self._call("PATCH", f"/nodes/{segment(node_id)}/tags", tags)
        self._snapshot.tag(node_id, tags)

    def terminate_node(self, node_id: str) -> None:
        self.terminate_nodes([node_id])

    def terminate_nodes(self, node_ids: list[str]) -> None:
        """Flushes the head's jobs first. A node whose flush fails is spared, and the others end."""
        if not self._settings.on_head:
            self._take_leave_of_head(node_ids)
        elif self._is_autoscaler:
            # `ray stop` ends the raylet first, and the second autoscaler may then condemn its own
            # node: in the middle of a `ray up`, or before `ray down` has flushed it.
            node_ids = [id for id in node_ids if not self._is_head(id)]
        failures = []
        fates = self._call("POST", "/down", {"nodes": list(node_ids)})
        for fate in fates:
            if fate["terminated"] or not fate["found"]:
                self._snapshot.end(fate["id"])
                self._torn_down.add(fate["id"])
            else:
                failures.append(f"{fate['id']} was spared: {fate['error']}")
        failures += [f"not flushed: {cause}" for cause in _flush_failures(fates)]
        # An autoscaler asks again by itself, and an error would stop it from adding nodes.
        if failures and self._is_autoscaler:
            _log.error("%s", "\n".join(failures))
        elif failures:
            raise Error("\n".join(failures))

    @property
    def max_terminate_nodes(self) -> None:
        """The host splits a batch that is too large for the provider."""
        return None

    def cleanup_cluster_resources(self) -> None:
        """The end of `ray down`. Nodes that Ray did not make keep the cluster in being."""
        if not self._call("GET", "/nodes"):
            self._call("POST", "/down", {})

    def safe_to_scale(self) -> bool:
        if "scaling" not in self._plugin["interfaces"]:
            return True
        return bool(self._call("GET", "/provider/safe-to-scale")["safe"])

    def post_process(self) -> None:
        if "scaling" in self._plugin["interfaces"]:
            self._call("POST", "/provider/post-process")

    def get_command_runner(
        self,
        log_prefix: str,
        node_id: str,
        auth_config: dict[str, Any],
        cluster_name: str,
        process_runner: ModuleType,
        use_internal_ip: bool,
        docker_config: dict[str, Any] | None = None,
    ) -> CommandRunnerInterface:
        """The provider says how a node is reached, so `auth` plays no part."""
        if self._is_autoscaler:
            return Runner(self._cluster, node_id, self._settings)
        # `ray up` lists nothing while it waits for the head, and so would never see it fail.
        look = partial(self._list, {})
        return Runner(self._cluster, node_id, self._settings, attended=True, on_silence=look)

    @cached_property
    def _plugin(self) -> Any:
        return self._call("GET", "/provider")

    def _list(self, tags: Mapping[str, str], query: str = "") -> list[Record]:
        """A node that `nodeferry up` made in the same cluster has no kind, and is none of Ray's."""
        nodes = self._snapshot.refresh(lambda: self._call("GET", f"/nodes{query}"))
        wanted = tags.items()
        return [n for n in nodes if TAG_RAY_NODE_KIND in n["tags"] and wanted <= n["tags"].items()]

    def _living(self, tags: Mapping[str, str]) -> list[Record]:
        return [node for node in self._list(tags) if node["state"] != "terminated"]

    def _node(self, id: str) -> Record:
        if node := self._snapshot.nodes.get(id):
            return node
        found = self._call("GET", f"/nodes?{urlencode({'id': id, 'terminated': 'true'})}")
        node = found[0] if found else _gone(id)
        self._snapshot.add([node])
        return node

    def _is_head(self, id: str) -> bool:
        return bool(self.node_tags(id).get(TAG_RAY_NODE_KIND) == NODE_KIND_HEAD)

    def _take_leave_of_head(self, leaving: list[str]) -> None:
        """Does on the head what its autoscaler would have done, for `ray down` and its like."""
        living = self._living({})
        running = [node["id"] for node in living if node["state"] == "running"]
        heads = [id for id in running if self._is_head(id)]
        if jobs := (self._settings.config or {}).get("sync"):
            # Only a node that Ray has set up can have run anything.
            set_up = [node["id"] for node in living if TAG_RAY_RUNTIME_CONFIG in node["tags"]]
            for head in (id for id in heads if id in set_up):
                self._flush_on(head)
                self._has_flushed_head = True
            # A head alone may go, or `ray up` could not replace one that has failed.
            workers = [id for id in leaving if id in set_up and not self._is_head(id)]
            if workers and not self._has_flushed_head:
                raise click.ClickException(
                    "nothing was terminated, since no head is running to flush the jobs. Start one "
                    "with `ray up`, or lose what was not sent with `nodeferry down --force`"
                )
            for head in (id for id in heads if id in set_up and id in leaving):
                self._rescue_from(head, jobs)
        for head in heads:
            if head in leaving:
                try:
                    _head.strip(self._cluster, head)
                except Error as error:
                    _log.warning("nodeferry's files stay on %s: %s", head, error)

    def _rescue_from(self, head: str, jobs: Mapping[str, Any]) -> None:
        # A later head may have the same id, and must not overwrite this one's results.
        created = "".join(filter(str.isdigit, self._node(head).get("created") or ""))[:14]
        folder = Path(_rescue.FOLDER, f"{head}-{created}").absolute()
        try:
            if _rescue.rescue(self._cluster, head, jobs, folder):
                click.echo(f"The results that only the head had are in {folder}", err=True)
        except Error as error:
            raise click.ClickException(
                f"nothing was terminated, since the results on the head were not fetched: {error}. "
                "Mend that and try again, or lose them with `nodeferry down --force`"
            ) from error

    def _flush_on(self, head: str) -> None:
        runner = Runner(self._cluster, head, self._settings)
        try:
            runner.run(shlex.join(self._settings.head_command("flush")))
        except click.ClickException as error:
            raise click.ClickException(
                "nothing was terminated, since the head's jobs were not flushed. Mend the cause "
                "above and try again, or lose what was not sent with `nodeferry down --force`"
            ) from error

    def _call(self, method: str, path: str, body: Any = None) -> Any:
        """Every call is safe to repeat."""
        patience = _HEAD_PATIENCE if self._settings.on_head else _USER_PATIENCE
        deadline, pause = time.monotonic() + patience, 0.25
        while True:
            try:
                return self._cluster._call(method, path, body)
            except UnavailableError as error:
                wait = max(pause, error.retry_after or 0)
                if error.category or time.monotonic() + wait > deadline:
                    raise
                _log.warning("trying again in %g s: %s", wait, error)
                time.sleep(wait)
                pause = min(2 * pause, 15)


def _complete(config: Mapping[str, Any]) -> Any:
    shapes = {
        name: {"config": each.get("node_config") or {}, "resources": each.get("resources") or {}}
        for name, each in config["available_node_types"].items()
    }
    with Settings.of(config["provider"], config["cluster_name"]).open() as cluster:
        return cluster._call("POST", "/provider/bootstrap", {"node_types": shapes})


def _gone(id: str) -> Record:
    addresses = ("internal_addresses", "external_addresses", "host_addresses")
    return {"id": id, "state": "terminated", "tags": {}, **dict.fromkeys(addresses, ())}
