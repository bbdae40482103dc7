"""Which node a worker runs or ran on."""

from __future__ import annotations

import ipaddress
import socket
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import urlsplit

from ..records import Node

WORKER_TAG = "dask-worker"
# The scheduler's clock is not the provider's.
_SKEW_SECONDS = 5


class Placement:
    """Answers from one listing. Where two nodes fit, the answer is None."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._by_worker: dict[str, list[Node]] = defaultdict(list)
        self._by_host: dict[str, list[Node]] = defaultdict(list)
        self._candidates: dict[tuple[str, str], list[Node]] = {}
        for node in nodes:
            if WORKER_TAG in node.tags:
                self._by_worker[node.tags[WORKER_TAG]].append(node)
            for host in {node.id, *node.internal_addresses, *node.external_addresses}:
                self._by_host[host].append(node)

    def node_of(self, worker: Mapping[str, Any] | None) -> Node | None:
        if worker is None:
            return None
        identity = worker["address"], str(worker.get("name"))
        if identity not in self._candidates:
            self._candidates[identity] = self._by_worker.get(identity[1]) or self._at(identity[0])
        # An address passes from node to node. One that was made later cannot have had the worker.
        latest = (worker.get("seen") or float("inf")) + _SKEW_SECONDS
        nodes = [
            node
            for node in self._candidates[identity]
            if node.created is None or node.created.timestamp() <= latest
        ]
        if len(nodes) > 1 and worker.get("seen"):
            nodes = [node for node in nodes if node.state != "terminated"] or _newest(nodes)
        return nodes[0] if len(nodes) == 1 else None

    def _at(self, address: str) -> list[Node]:
        host = urlsplit(address).hostname or ""
        try:
            return self._by_host.get(str(ipaddress.ip_address(host)), [])
        except ValueError:
            pass
        # A pod's host name is its id, or starts with it.
        if named := self._by_host.get(host) or self._by_host.get(host.split(".")[0]):
            return named
        try:
            found = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
        except (OSError, UnicodeError):
            return []
        return list({node.id: node for at in found for node in self._by_host.get(at, [])}.values())


def _newest(nodes: list[Node]) -> list[Node]:
    newest = max((node.created for node in nodes if node.created), default=None)
    return [node for node in nodes if node.created in (newest, None)]
