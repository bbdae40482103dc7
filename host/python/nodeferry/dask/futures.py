"""`describe`: joins what the client, the scheduler, the workers and the provider each know."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Hashable, Iterable
from typing import Any

import cloudpickle
from distributed import Client, Future, default_client

from ..cluster import Cluster
from ..errors import Error, UsageError
from ..records import Node
from . import _remote
from ._placement import Placement
from .cluster import NodeCluster
from .tasks import Task, Tasks

cloudpickle.register_pickle_by_value(_remote)


def keep_history(client: Client, *, max_tasks: int = 100_000) -> None:
    """Makes the scheduler remember its last tasks, for `describe`. Call it before they run.

    Without it, nothing is known of a released task, nor of a death that a task survived. A
    scheduler that keeps a history already goes on as it was.
    """
    client.register_plugin(_remote.History(max_tasks))


def describe(
    futures: Future[Any] | Iterable[Future[Any] | Hashable],
    cluster: Cluster | None = None,
    *,
    client: Client | None = None,
) -> Tasks:
    """A record for each future or key, in order.

    `cluster` holds the workers' nodes. It defaults to that of the client's `NodeCluster`, or else
    to `Cluster()`.
    """
    wanted = [futures] if isinstance(futures, Future | str) else list(futures)
    if not wanted:
        return Tasks()
    client = client or _client_of(wanted)
    if client.asynchronous:
        raise UsageError("`describe` blocks, so it needs a Client that is not asynchronous")
    keys = [each.key if isinstance(each, Future) else each for each in wanted]
    pending = {each.key for each in wanted if isinstance(each, Future) and each.status == "pending"}
    ask_worker = cloudpickle.dumps(_remote.on_worker)
    known = pickle.loads(client.run_on_scheduler(_remote.survey, keys, pending, ask_worker))
    cluster, nodes = _nodes(cluster, client)
    placement = Placement(nodes)
    return Tasks(
        _task(key, _with_clients_word(known[key], each), placement, cluster)
        for key, each in zip(keys, wanted, strict=True)
    )


def _client_of(wanted: list[Any]) -> Client:
    clients = {each.client for each in wanted if isinstance(each, Future) and each.client}
    if len({client.scheduler.address for client in clients}) > 1:
        raise UsageError("these futures belong to several schedulers. Describe each one's apart")
    client: Client = clients.pop() if clients else default_client()
    return client


def _with_clients_word(facts: _remote.Facts, future: Any) -> _remote.Facts:
    """The scheduler forgets a cancelled task at once, though a worker may still be running it."""
    # A future that its holder released also calls itself cancelled.
    if not isinstance(future, Future) or future.status != "cancelled" or future._cleared:
        return facts
    return {"worker": facts.get("interrupted_on")} | facts | {"state": "cancelled"}


def _task(
    key: Hashable, facts: _remote.Facts, placement: Placement, cluster: Cluster | None
) -> Task:
    worker, dead = facts.get("worker"), facts.get("dead_worker")
    dead_node = placement.node_of(dead)
    return Task(
        key=key,
        state=facts.get("state"),
        duration=facts.get("duration"),
        exception=facts.get("exception"),
        traceback=facts.get("traceback"),
        caused_by=facts.get("caused_by"),
        worker=worker and worker["address"],
        node=placement.node_of(worker),
        dead_worker=dead and dead["address"],
        reason=dead_node.reason if dead_node else None,
    )._in(cluster)


def _nodes(cluster: Cluster | None, client: Client) -> tuple[Cluster | None, list[Node]]:
    ours = client.cluster if isinstance(client.cluster, NodeCluster) else None
    if cluster := cluster or (ours.cluster if ours else None):
        remembered = list(ours._lost) if ours else []
        listed = cluster.nodes(terminated=True)
        return cluster, list({node.id: node for node in listed + remembered}.values())
    try:
        return _default_cluster(), _default_cluster().nodes(terminated=True)
    except Error as error:
        warnings.warn(f"nodes are unknown; pass `cluster`. {error}", stacklevel=3)
        return None, []


@functools.cache
def _default_cluster() -> Cluster:
    return Cluster()
