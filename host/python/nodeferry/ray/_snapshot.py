"""The last list of nodes, with the changes since. Ray asks it thousands of times a loop."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

Record: TypeAlias = Mapping[str, Any]
"""A node as the API gives it. It is replaced and never changed, so reading takes no lock."""

_Change: TypeAlias = Callable[[dict[str, Record]], object]


class Snapshot:
    def __init__(self) -> None:
        self.nodes: dict[str, Record] = {}
        self._lock = threading.Lock()
        self._listing = threading.Lock()
        self._missed: list[_Change] = []

    def refresh(self, fetch: Callable[[], Iterable[Record]]) -> list[Record]:
        """A list can be older than a change that ends before it does, so those are made again."""
        with self._listing:
            with self._lock:
                self._missed = []
            nodes = {node["id"]: node for node in fetch()}
            with self._lock:
                for change in self._missed:
                    change(nodes)
                self.nodes = nodes
                return list(nodes.values())

    def add(self, records: Iterable[Record]) -> None:
        new = {node["id"]: node for node in records}
        self._change(lambda nodes: nodes.update(new))

    def tag(self, id: str, tags: Mapping[str, str]) -> None:
        tags = dict(tags)
        self._amend(id, lambda node: {"tags": node["tags"] | tags})

    def end(self, id: str) -> None:
        self._amend(id, lambda _: {"state": "terminated"})

    def _amend(self, id: str, fields: Callable[[Record], Record]) -> None:
        def change(nodes: dict[str, Record]) -> None:
            if node := nodes.get(id):
                nodes[id] = {**node, **fields(node)}

        self._change(change)

    def _change(self, change: _Change) -> None:
        with self._lock:
            change(self.nodes)
            self._missed.append(change)
