"""A provider for the REST cloud in ../cloud. Each cluster is one of its projects."""

from nodeferry_sdk import Description, Json, http, no_capacity
from nodeferry_sdk.provider import (
    PENDING,
    RUNNING,
    Cluster,
    Filter,
    Launch,
    Node,
    NodeProvider,
    Tags,
    Traits,
    export,
    ssh,
)

# The host adds the token. The plugin knows only its name in the user's config.
CREDENTIAL = "cloud"


def grants(config: Json) -> Json:
    needed: Json = {"http": [{"url": config["url"], "credentials": [CREDENTIAL]}]}
    if "ssh_user" in config:
        users = [config["ssh_user"]]
        needed["connect"] = {"ssh": {"hosts": ["192.0.2.0/24"], "users": users}}
    return needed


class Cloud(NodeProvider):
    description = Description(
        name="cloud-python",
        version="0.1.0",
        summary="Servers of a small REST cloud.",
        grants=grants({"url": "https://cloud.example"}),
        schema={
            "type": "object",
            "additionalProperties": False,
            "required": ["url"],
            "properties": {
                "url": {"type": "string", "description": "The cloud's API."},
                "ssh_user": {"type": "string", "description": "Whom to log in as."},
            },
        },
    )

    def traits(self, cluster: Cluster) -> Traits:
        return Traits(grants=grants(cluster.config))

    def list_nodes(self, cluster: Cluster, wanted: Filter) -> list[Node]:
        nodes: list[Node] = []
        after = 0
        while after is not None:
            page = call(cluster, "GET", f"?after={after}").success().json()
            nodes += [node(cluster, server) for server in page["servers"]]
            after = page["next"]
        return nodes

    def create(self, cluster: Cluster, launch: Launch) -> list[Node]:
        order = {
            "size": launch.config.get("size", "small"),
            "count": launch.count,
            "labels": launch.tags,
            "request_id": launch.idempotency_key,
        }
        response = call(cluster, "POST", "", order)
        if response.status == 402:
            raise no_capacity(response.json()["error"])
        return [node(cluster, made) for made in response.success().json()["servers"]]

    def set_tags(self, cluster: Cluster, node_id: str, tags: Tags) -> None:
        call(cluster, "PATCH", f"/{http.escape(node_id)}", {"labels": tags}).success()

    def terminate(self, cluster: Cluster, node_id: str) -> None:
        response = call(cluster, "DELETE", f"/{http.escape(node_id)}")
        if response.status != 404:
            response.success()


def call(
    cluster: Cluster, method: str, rest: str, body: object = None
) -> http.Response:
    api = cluster.config["url"].rstrip("/")
    url = f"{api}/v1/projects/{http.escape(cluster.name)}/servers{rest}"
    return http.send(method, url, body=body, credential=CREDENTIAL)


def node(cluster: Cluster, server: Json) -> Node:
    user = cluster.config.get("ssh_user")
    return Node(
        id=server["id"],
        state=RUNNING if server["status"] == "active" else PENDING,
        tags=server["labels"],
        created=server["created_ms"],
        external_addresses=[server["address"]],
        connection=ssh(server["address"], user) if user else None,
    )


Identity = Provider = export(Cloud())
