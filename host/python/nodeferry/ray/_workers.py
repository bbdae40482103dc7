"""Which cluster holds a Ray worker, and how it is reached when nobody has said."""

from __future__ import annotations

import hashlib
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from ..cluster import Cluster
from ._settings import HEAD_CONFIG

_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_BOOTSTRAP_CONFIG = "~/ray_bootstrap_config.yaml"


class Workers:
    """One private host, started at the first need: a server's jobs cannot write to the driver."""

    def __init__(self, config: str | Mapping[str, Any] | None, namespace: str | None) -> None:
        self._config, self._namespace, self._ssh = config, namespace, None
        if config is None and namespace is None:
            # The autoscaler flushes the jobs of that config's cluster before it ends a node.
            if (of_ray_up := Path.home() / HEAD_CONFIG).is_file():
                self._config = str(of_ray_up)
            elif _OWN_NAMESPACE.is_file():
                self._namespace = _OWN_NAMESPACE.read_text().strip()
            else:
                self._ssh = _bootstrap_ssh()
        self._lock = threading.Lock()
        self._first: Cluster | None = None

    def at(self, address: str, ray_node: str) -> tuple[Cluster, str]:
        """The cluster, and the id in it, of the node with this address."""
        cluster = self._main()
        if self._ssh:
            config = {**self._ssh, "hosts": [address], "adopt": True}
            # Host keys are kept by cluster, and an address may pass to another machine.
            cluster = self._beside(ray_node, {"plugin": "ssh", "config": config})
        return cluster, cluster.find(address).id

    def nowhere(self) -> Cluster:
        """A cluster for work that involves no node, and so must not depend on listing any."""
        return self._beside("", {"plugin": "local"})

    def close(self) -> None:
        if self._first:
            self._first.close()

    def _main(self) -> Cluster:
        with self._lock:
            self._first = self._first or Cluster(self._config, namespace=self._namespace, server="")
            return self._first

    def _beside(self, purpose: str, provider: Mapping[str, Any]) -> Cluster:
        name = f"tune-{hashlib.sha256(purpose.encode()).hexdigest()[:12]}"
        return self._main()._beside({"cluster": name, "provider": provider})


def _bootstrap_ssh() -> dict[str, Any] | None:
    """What `ray up` left on the head, as settings of the `ssh` provider."""
    try:
        config = yaml.safe_load(Path(_BOOTSTRAP_CONFIG).expanduser().read_text())
    except FileNotFoundError:
        return None
    auth, docker = config.get("auth") or {}, config.get("docker") or {}
    settings = {
        "user": auth.get("ssh_user"),
        "key_file": auth.get("ssh_private_key"),
        "container": docker.get("container_name"),
    }
    return {key: value for key, value in settings.items() if value} if settings["user"] else None
