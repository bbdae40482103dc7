"""What `describe` returns, and how it prints."""

from __future__ import annotations

import html
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from ..cluster import Cluster, StrPath
from ..errors import NotFoundError
from ..records import Completed, Copied, Node

_HEADINGS = ("KEY", "STATE", "DURATION", "WORKER", "NODE", "DETAIL")
_MOST_ROWS = 50
_MOST_CHARACTERS = 120


@dataclass(frozen=True)
class Task:
    """One future. What cannot be known is None."""

    key: Hashable
    state: Literal["waiting", "running", "finished", "failed", "cancelled"] | None
    duration: float | None
    """Seconds that it ran, or has run so far."""
    exception: str | None
    traceback: str | None
    caused_by: Hashable | None
    """The key of the task whose failure this one inherited."""
    worker: str | None
    node: Node | None
    dead_worker: str | None
    """The last worker that died while it held this task, or the one that caused its failure."""
    reason: str | None
    """What that worker's node says of the death, such as `OOMKilled`."""
    # No field, so that a task can be pickled, or be a row of a pandas table.
    _cluster: ClassVar[Cluster | None] = None

    def exec(self, argv: Sequence[str], **options: Any) -> Completed:
        """`Cluster.exec`, on this task's node."""
        cluster, node = self._where()
        return cluster.exec(node, argv, **options)

    def copy_from(self, remote: StrPath, local: StrPath, **options: Any) -> Copied:
        """`Cluster.copy_from`, on this task's node."""
        cluster, node = self._where()
        return cluster.copy_from(node, remote, local, **options)

    def copy_to(self, local: StrPath, remote: StrPath, **options: Any) -> Copied:
        """`Cluster.copy_to`, on this task's node."""
        cluster, node = self._where()
        return cluster.copy_to(node, local, remote, **options)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cluster": None}

    def _in(self, cluster: Cluster | None) -> Task:
        vars(self)["_cluster"] = cluster
        return self

    def _where(self) -> tuple[Cluster, Node]:
        if self._cluster and self.node:
            return self._cluster, self.node
        if self.node:
            why = "it is a copy, which has no `Cluster`. Describe it again"
        elif self.worker:
            why = f"no single node of the cluster has its worker, {self.worker}. Check `cluster`"
        else:
            why = "it has no known worker. Describe it again once it runs"
        raise NotFoundError(f"task {self.key!r} is on no known node: {why}")

    def _cells(self) -> list[str]:
        detail = [
            self.dead_worker and f"worker died{f' ({self.reason})' if self.reason else ''}",
            self.caused_by is not None and f"caused by {self.caused_by}",
            self.exception,
        ]
        return [
            _plain(cell or "")
            for cell in (
                str(self.key),
                self.state,
                None if self.duration is None else f"{self.duration:.2f} s",
                self.worker,
                self.node and self.node.id,
                ": ".join(part for part in detail if part),
            )
        ]


class Tasks(list[Task]):
    """A list that prints as a table."""

    def __repr__(self) -> str:
        rows = [list(_HEADINGS), *self._rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([*lines, *self._rest()])

    def _repr_html_(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            start = f'<{tag} style="text-align: left">'
            return "<tr>" + "".join(f"{start}{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self._rows())
        rest = "".join(f"<p>{line}</p>" for line in self._rest())
        return f"<table><thead>{row('th', _HEADINGS)}</thead><tbody>{body}</tbody></table>{rest}"

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """Without this, IPython prints any list by its own rules."""
        printer.text(repr(self))

    def _rows(self) -> list[list[str]]:
        return [task._cells() for task in self[:_MOST_ROWS]]

    def _rest(self) -> list[str]:
        return [f"and {len(self) - _MOST_ROWS} more"] if len(self) > _MOST_ROWS else []


def _plain(text: str) -> str:
    """One short line, which cannot steer a terminal."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MOST_CHARACTERS])
    return shown + "…" if len(text) > _MOST_CHARACTERS else shown
