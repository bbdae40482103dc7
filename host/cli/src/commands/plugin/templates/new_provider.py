"""A node provider.

As it stands, its nodes are folders on this machine, and it keeps their tags in its
state. For a real backend, replace the calls to `local_nodes` with `nodeferry_sdk.http`.
The comments in sdk/wit/provider.wit say what each call must do.
"""

from functools import partial

from nodeferry_sdk import Description, Json, not_found, state
from nodeferry_sdk.provider import (
    RUNNING,
    Cluster,
    Filter,
    Launch,
    Node,
    NodeProvider,
    Tags,
    Traits,
    export,
    local,
)
from wit_world.imports import local_nodes

GRANTS = {"connect": {"local": True}}


class MyProvider(NodeProvider):
    description = Description(
        name="plugin-name",
        version="0.1.0",
        summary="Say here, in one line, what it does.",
        grants=GRANTS,
        schema={
            "type": "object",
            "additionalProperties": False,
            "properties": {
                "command": {
                    "description": "A program and its arguments, for each node.",
                    "type": "array",
                    "items": {"type": "string"},
                },
            },
        },
    )

    def traits(self, cluster: Cluster) -> Traits:
        return Traits(grants=GRANTS)

    def list_nodes(self, cluster: Cluster, wanted: Filter) -> list[Node]:
        """Only this cluster's nodes. The host applies the filter."""
        return records(local_nodes.list_all())

    def create(self, cluster: Cluster, launch: Launch) -> list[Node]:
        """The host may repeat a launch. The same keys then make no node twice."""
        command = cluster.config.get("command", [])
        keys = [f"{launch.idempotency_key}/{index}" for index in range(launch.count)]
        for key in keys:
            state.update(partial(remember, key, launch.tags))
        specs = [local_nodes.Spec(key, command, []) for key in keys]
        return records([local_nodes.create(spec) for spec in specs])

    def set_tags(self, cluster: Cluster, node_id: str, tags: Tags) -> None:
        key = key_of(node_id)
        if key is None:
            raise not_found(f"there is no node {node_id}")
        state.update(lambda kept: kept.setdefault(key, {}).update(tags))

    def terminate(self, cluster: Cluster, node_id: str) -> None:
        """A node that is gone already is no error."""
        key = key_of(node_id)
        if key is not None:
            local_nodes.remove(node_id)
            state.update(lambda kept: kept.pop(key, None))


def remember(key: str, tags: Tags, kept: Json) -> None:
    """Every call runs in a fresh instance, so only state outlives one."""
    kept.setdefault(key, tags)


def key_of(node_id: str) -> str | None:
    return next((n.key for n in local_nodes.list_all() if n.id == node_id), None)


def records(nodes: list[local_nodes.LocalNode]) -> list[Node]:
    kept = state.load()
    return [
        Node(
            id=node.id,
            state=RUNNING,
            tags=kept.get(node.key, {}),
            created=node.created,
            internal_addresses=[node.address],
            connection=local(node.id),
        )
        for node in nodes
    ]


Identity = Provider = export(MyProvider())
