"""The `provider` block of Ray's cluster config."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..cluster import Cluster
from ..errors import DeniedError, UsageError

HEAD_CONFIG = "nodeferry-ray.yaml"
"""In the head's home, so that a job's relative paths start there."""


@dataclass(frozen=True)
class Settings:
    config: dict[str, Any] | None
    """A nodeferry config. None on the head, which has it in a file."""
    namespace: str | None
    context: str | None
    kubeconfig: str | None
    head_credentials: list[str]
    send_package: bool

    @classmethod
    def of(cls, block: Mapping[str, Any], cluster_name: str) -> Settings:
        config = block.get("nodeferry")
        if not block.get("on_head") and not isinstance(config, dict):
            raise UsageError(
                "`provider.nodeferry` must hold a nodeferry config. Write the cluster's YAML with "
                "`nodeferry ray-config`"
            )
        sent = block.get("head_credentials") or []
        known = list((config or {}).get("credentials") or {})
        if not isinstance(sent, list) or any(name not in known for name in sent):
            raise UsageError(
                f"`provider.head_credentials` is {sent!r}, but must be a list of names from "
                f"`provider.nodeferry.credentials`, which has {known}"
            )
        return cls(
            config=None if config is None else {**config, "cluster": cluster_name},
            namespace=block.get("namespace"),
            context=block.get("context"),
            kubeconfig=block.get("kubeconfig"),
            head_credentials=sent,
            send_package=block.get("send_package", True),
        )

    @property
    def on_head(self) -> bool:
        return self.config is None

    def open(self) -> Cluster:
        """With no server, since the head has none, and with no job, since those are the head's."""
        config = f"~/{HEAD_CONFIG}" if self.config is None else {**self.config, "sync": {}}
        return Cluster(
            config,
            namespace=self.namespace,
            context=self.context,
            kubeconfig=self.kubeconfig,
            server="",
        )

    def head_command(self, *arguments: str) -> list[str]:
        namespace = [f"--namespace={self.namespace}"] if self.namespace else []
        return ["nodeferry", f"--file=~/{HEAD_CONFIG}", *namespace, *arguments]

    def head_block(self, block: Mapping[str, Any]) -> dict[str, Any]:
        """Ray logs this, so the config and whatever it took from `$env` stay out."""
        mine = ("nodeferry", "context", "kubeconfig", "head_credentials", "send_package")
        return {key: value for key, value in block.items() if key not in mine} | {"on_head": True}


def inert(config: Any) -> Any:
    """A config that a plugin wrote. The host reads it as the user's, and would expand it."""
    if isinstance(config, dict) and config.keys() & {"$file", "$env"}:
        raise DeniedError(
            "the provider put `$file` or `$env` in its own config, which would show it your files "
            "or variables. Do not use this plugin"
        )
    if isinstance(config, dict | list):
        for item in config.values() if isinstance(config, dict) else config:
            inert(item)
    return config
