"""`Cluster`: each method is one call of the HTTP API."""

from __future__ import annotations

import base64
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, TypeAlias
from urllib.parse import urlencode

from ._api import Api
from ._host import PrivateHost
from ._http import Endpoint, Hangup, segment
from .errors import CommandError, Error, HostError, TransferError, UsageError, _from_reply
from .records import Checkpoint, Completed, Copied, Flushed, Job, Node, Restored, _build

StrPath: TypeAlias = "str | os.PathLike[str]"
Links: TypeAlias = Literal["keep", "follow"]
"""What a copy does with links. With neither, it fails for one that would lead nowhere."""


class Cluster:
    """A provider's nodes. Safe to share among threads.

    `config` is the path of a config file, or its contents as a mapping. With neither, the cluster
    is that of `./nodeferry.yaml`, or else the pods of a namespace, as for the commands.

    `server` defaults to NODEFERRY_SERVER. If it is empty or unset, a private host is started, which
    ends with `close` or with this process. With a server, `name` picks one of the tenant's
    clusters, and `token` defaults to NODEFERRY_TOKEN.
    """

    name: str

    def __init__(
        self,
        config: StrPath | Mapping[str, Any] | None = None,
        *,
        namespace: str | None = None,
        selector: str | None = None,
        context: str | None = None,
        kubeconfig: StrPath | None = None,
        server: str | None = None,
        token: str | None = None,
        name: str | None = None,
    ) -> None:
        file = None if isinstance(config, Mapping) else config
        chosen = {"namespace": namespace, "selector": selector, "context": context}
        flags = _flags(file=file, kubeconfig=kubeconfig, **chosen)
        server = os.environ.get("NODEFERRY_SERVER") if server is None else server
        if server and flags:
            raise UsageError(
                f"a server has its own config, so {flags[0]} does not apply. Give the cluster's "
                "`name`, or its config as a mapping"
            )
        if name and not server:
            raise UsageError("`name` picks one of a server's clusters. Give `server` too")
        if name and isinstance(config, Mapping) and name != config.get("cluster"):
            raise UsageError(f"the config's `cluster` is not {name!r}. Leave `name` out")
        token = token or os.environ.get("NODEFERRY_TOKEN")
        self._api = Api(Endpoint(server, token) if server else PrivateHost(flags))
        if isinstance(config, Mapping):
            self._put(config)
        elif self._api.host:
            self.name = self._api.host.running().cluster
        else:
            self.name = name or self._only_cluster()

    def nodes(
        self, tags: Mapping[str, str] | None = None, *, terminated: bool = False
    ) -> list[Node]:
        """The nodes that have all of `tags`, oldest first."""
        query = [("tag", f"{key}={value}") for key, value in (tags or {}).items()]
        query += [("terminated", "true")] if terminated else []
        return [Node._of(node) for node in self._call("GET", f"/nodes?{urlencode(query)}")]

    def find(self, address: str) -> Node:
        """The node with this id or address, such as `10.0.0.7` or `tcp://10.0.0.7:4021`."""
        return Node._of(self._call("GET", _node_path(address)))

    def up(self, counts: Mapping[str, int] | None = None, *, wait: int | None = 600) -> list[Node]:
        """Brings each type to its count, and waits that many seconds for the nodes to run.

        If it waits, each job that has `restore` set then gives them its newest checkpoints.
        """
        self._call("POST", "/up", _given(counts=dict(counts or {}), wait=wait or None))
        if wait:
            _all_restored(self._call("POST", "/restore", {}))
        return self.nodes()

    def create(
        self,
        type: str | None = None,
        count: int = 1,
        *,
        config: Mapping[str, Any] | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> list[Node]:
        """Starts `count` more nodes, of a type in the config or from a node type's `config`."""
        body = _given(type=type, count=count, config=config, tags=tags and dict(tags))
        return [Node._of(node) for node in self._call("POST", "/nodes", body)]

    def down(self, nodes: Sequence[Node | str] | None = None, *, force: bool = False) -> None:
        """Flushes, unless `force`, and terminates these nodes. `None` means the whole cluster."""
        body = _given(nodes=None if nodes is None else _ids(nodes), force=force)
        ended = self._call("POST", "/down", body)
        causes = _flush_failures(ended)
        # A `Node` was listed once, so if it is not found it has ended. A string may be mistyped.
        listed = {node.id for node in nodes or () if isinstance(node, Node)}
        failed = [it for it in ended if it["error"] and (it["found"] or it["id"] not in listed)]
        if spared := [f"{node['id']}: {node['error']}" for node in failed]:
            kind = TransferError if causes else Error
            raise kind("\n".join(["not every node was terminated", *spared, *causes]))
        if causes:
            raise TransferError("\n".join(["not everything was flushed", *causes]))

    def tag(self, node: Node | str, tags: Mapping[str, str]) -> None:
        """Adds or replaces tags, and keeps the node's others."""
        self._call("PATCH", f"{_node_path(node)}/tags", dict(tags))

    def exec(
        self,
        node: Node | str,
        argv: Sequence[str],
        *,
        stdin: bytes | None = None,
        container: str | None = None,
        timeout: float | None = None,
        check: bool = False,
        on_stdout: Callable[[bytes], object] | None = None,
        on_stderr: Callable[[bytes], object] | None = None,
    ) -> Completed:
        """Runs a program, with no shell. Output goes to its callback, or else into the result."""
        if isinstance(argv, str | bytes):
            raise UsageError("a command is a list of words. For a shell, write ['sh', '-c', text]")
        stdout, stderr = bytearray(), bytearray()
        sinks = {"stdout": on_stdout or stdout.extend, "stderr": on_stderr or stderr.extend}
        code = self._exec(node, argv, stdin, sinks, container=container, timeout=timeout)
        completed = Completed(code, bytes(stdout), bytes(stderr))
        return _checked(completed, argv[0], node) if check else completed

    def copy_to(
        self,
        node: Node | str,
        local: StrPath,
        remote: StrPath,
        *,
        container: str | None = None,
        links: Links | None = None,
    ) -> Copied:
        """As `cp -a`, from this machine. The node may be `*`, for all."""
        places = _here(local), self._place(node, remote)
        return self._copy("cp", *places, container=container, links=links)

    def copy_from(
        self,
        node: Node | str,
        remote: StrPath,
        local: StrPath,
        *,
        container: str | None = None,
        links: Links | None = None,
    ) -> Copied:
        """As `cp -a`, to this machine. In `local`, `{node}` stands for the node's id."""
        places = self._place(node, remote), _here(local)
        return self._copy("cp", *places, container=container, links=links)

    def sync_up(
        self,
        node: Node | str,
        local: StrPath,
        remote: StrPath,
        *,
        delete: bool = False,
        exclude: Sequence[str] = (),
        container: str | None = None,
        links: Links | None = None,
    ) -> Copied:
        """Makes `remote` hold what `local` holds, sending only what differs."""
        places = _here(local), self._place(node, remote)
        return self._copy("sync", *places, exclude, links, delete=delete, container=container)

    def sync_down(
        self,
        node: Node | str,
        remote: StrPath,
        local: StrPath,
        *,
        delete: bool = False,
        exclude: Sequence[str] = (),
        container: str | None = None,
        links: Links | None = None,
    ) -> Copied:
        """Makes `local` hold what `remote` holds, sending only what differs."""
        places = self._place(node, remote), _here(local)
        return self._copy("sync", *places, exclude, links, delete=delete, container=container)

    def start_job(
        self,
        name: str,
        source: StrPath,
        destination: StrPath,
        *,
        upload: str | None = None,
        policy: str | None = None,
        policy_config: Mapping[str, Any] | None = None,
        exclude: Sequence[str] = (),
        delete: bool = False,
        prune: Sequence[str] = (),
        restore: bool = False,
    ) -> None:
        """Starts or changes a sync job. Its places are written as in a config: `*:/tmp/results`.

        With a server, a path is inside the tenant's folder, and the job outlives this process.
        The policy is `checkpoints` for a job from nodes, and otherwise `periodic`.
        """
        # A config with no name is for the built-in whose keys it has.
        if policy is None and policy_config is not None:
            policy = "periodic" if {"every", "upload_every"} & {*policy_config} else "checkpoints"
        body = {
            "from": source,
            "to": destination,
            "exclude": _words(exclude),
            "prune": _words(prune),
            **_given(upload=upload, delete=delete, restore=restore or None),
            **_given(policy=policy and _given(plugin=policy, config=policy_config)),
        }
        self._api.order("PUT", self._path(f"/jobs/{segment(name)}"), body)

    def stop_job(self, name: str, *, force: bool = False) -> list[Flushed]:
        """Flushes a job, unless `force`, and stops it. If the flush fails, the job runs on."""
        path = self._path(f"/jobs/{segment(name)}")
        try:
            flushed = self._api.call("DELETE", f"{path}?force=true" if force else path)
        except Error as error:
            # The API's plain failure is the flush's, and the job has stayed.
            if type(error) is Error and not force:
                raise TransferError(str(error)) from None
            raise
        if self._api.host:
            self._api.host.forget(path)
        return _all_flushed(flushed or [])

    def jobs(self) -> list[Job]:
        """How each job stands."""
        return [Job._of(job) for job in self._call("GET", "/jobs")]

    def flush(self) -> list[Flushed]:
        """Waits until every hop of every job durably holds all that was written before now."""
        return _all_flushed(self._call("POST", "/flush", {}))

    def hint(
        self,
        name: str,
        path: StrPath | None = None,
        *,
        node: Node | str | None = None,
        job: str | None = None,
        value: object = None,
    ) -> list[str]:
        """Passes word to the policies, and returns the jobs that heard it.

        `finished` says that the folder at `path`, inside the job's, is complete.
        """
        body = _given(name=name, path=path, node=node and _id(node), job=job, value=value)
        return list(self._call("POST", "/hint", body))

    def checkpoints(self, place: StrPath | None = None) -> list[Checkpoint]:
        """The committed checkpoints of a folder or a bucket, or else of each job's.

        Each series comes in the order of its steps.
        """
        query = urlencode(_given(place=place and self._near(place)))
        return [Checkpoint._of(it) for it in self._call("GET", f"/checkpoints?{query}")]

    def restore(self, source: StrPath, destination: StrPath) -> Restored:
        """Copies the newest whole checkpoint of each series, checked against its record.

        Places are written as in a config. With a server, a path is inside the tenant's folder.
        """
        body = {"from": self._near(source), "to": self._near(destination)}
        return _all_restored(self._call("POST", "/restore", body))[0]

    def close(self) -> None:
        """Flushes and ends a private host, or raises `TransferError` after that. Nodes stay."""
        if self._api.host:
            self._api.host.close()

    def __enter__(self) -> Cluster:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<nodeferry.Cluster {self.name}>"

    def _path(self, rest: str = "") -> str:
        return f"/v1/clusters/{segment(self.name)}{rest}"

    def _call(self, method: str, rest: str, body: Any = None) -> Any:
        return self._api.call(method, self._path(rest), body)

    def _near(self, place: StrPath) -> str:
        """A private host must take a relative path from this process's folder, not its own."""
        is_path = ":" not in os.fspath(place).partition("/")[0]
        return _here(place) if is_path and self._api.host else os.fspath(place)

    def _put(self, config: Mapping[str, Any]) -> None:
        if not isinstance(config.get("cluster"), str):
            raise UsageError("the config has no name. Add one, as in {'cluster': 'tuning'}")
        self.name = config["cluster"]
        # Others may have jobs in a server's cluster.
        query = "" if self._api.host else "?keep_jobs=true"
        self._api.order("PUT", self._path(query), dict(config))

    def _beside(self, config: Mapping[str, Any]) -> Cluster:
        """Another cluster on the same host."""
        other = object.__new__(Cluster)
        other._api = self._api
        other._put(config)
        return other

    def _only_cluster(self) -> str:
        names: list[str] = [cluster["name"] for cluster in self._api.call("GET", "/v1/clusters")]
        if len(names) != 1:
            known = ", ".join(names) or "none"
            raise UsageError(f"say which cluster, by `name` or `config`. The tenant has: {known}")
        return names[0]

    def _exec(
        self,
        node: Node | str,
        argv: Sequence[str],
        stdin: bytes | None,
        sinks: Mapping[str, Callable[[bytes], object]],
        hangup: Hangup | None = None,
        **options: Any,
    ) -> int:
        encoded = None if stdin is None else base64.b64encode(stdin).decode()
        body = _given(argv=list(argv), stdin=encoded, **options)
        path = self._path(f"{_node_path(node)}/exec")
        with closing(self._api.lines("POST", path, body, hangup)) as lines:
            for line in lines:
                if "error" in line:
                    raise _from_reply(line["error"])
                if "exit" in line:
                    return int(line["exit"])
                for stream in sinks.keys() & line.keys():
                    sinks[stream](base64.b64decode(line[stream]))
        raise HostError(f"nodeferry went away while {argv[0]} ran on {_id(node)}")

    def _place(self, node: Node | str, path: StrPath) -> str:
        word = _id(node)
        # An IPv6 address, a port or a scheme would end the node's part of the place early. With a
        # server a command copies, and only a call tells what kind of error a wrong node is.
        if ":" in word or "/" in word or (word != "*" and not self._api.host):
            word = self.find(word).id
        # And `NODE://` would be a scheme.
        remote = os.fspath(path)
        return f"{word}:{'/' + remote.lstrip('/') if remote.startswith('//') else remote}"

    def _copy(
        self,
        mode: str,
        source: str,
        destination: str,
        exclude: Sequence[str] = (),
        links: Links | None = None,
        **options: Any,
    ) -> Copied:
        if self._api.host:
            body = {"from": source, "to": destination, "mode": mode, "exclude": _words(exclude)}
            report = self._call("POST", "/copies", body | _given(links=links, **options))
        else:
            flags = _flags(links=links == "keep", dereference=links == "follow", **options)
            flags += [f"--exclude={glob}" for glob in _words(exclude)]
            report = self._api.run(self.name, [mode, *flags, "--", source, destination])
        transfers = report["transfers"]
        if failures := [transfer["error"] for transfer in transfers if transfer["error"]]:
            raise TransferError("\n".join(failures))
        warnings = [warning for transfer in transfers for warning in transfer["warnings"]]
        return _build(Copied, report, warnings=warnings)


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _flags(**values: StrPath | bool | None) -> list[str]:
    return [
        f"--{name}" if value is True else f"--{name}={os.fspath(value)}"
        for name, value in values.items()
        if value is not None and value is not False
    ]


def _words(words: Sequence[str]) -> list[str]:
    """A lone string is one word, and not a sequence of letters."""
    return [words] if isinstance(words, str) else list(words)


def _id(node: Node | str) -> str:
    return node.id if isinstance(node, Node) else node


def _ids(nodes: Sequence[Node | str]) -> list[str]:
    return [_id(nodes)] if isinstance(nodes, Node | str) else [_id(node) for node in nodes]


def _node_path(node: Node | str) -> str:
    return f"/nodes/{segment(_id(node))}"


def _here(path: StrPath) -> str:
    """Absolute, with its ending kept: `folder/.` means something else than `folder` to `cp`."""
    if not os.fspath(path):
        raise UsageError("a path cannot be empty. For the current folder, write '.'")
    if path == "-":
        raise UsageError("only `nodeferry cp` streams through -. For such a file, write './-'")
    return os.path.join(os.getcwd(), os.path.expanduser(path))


def _checked(completed: Completed, program: str, node: Node | str) -> Completed:
    if completed.exit_code == 0:
        return completed
    said = completed.stderr[-2000:].decode(errors="replace").strip()
    error = CommandError(
        f"{program} exited with {completed.exit_code} on {_id(node)}\n{said}".strip()
    )
    error.completed = completed
    raise error


def _flush_failures(ended: Sequence[Mapping[str, Any]]) -> list[str]:
    """What failed in the flush of a `down`, once each. A node that had ended has none to spare."""
    hops = [hop for node in ended for hop in node["flushed"] if hop["error"]]
    return list(dict.fromkeys(map(_describe_failure, hops)))


def _describe_failure(hop: Mapping[str, Any]) -> str:
    return ": ".join(filter(None, [hop["job"], hop.get("node"), hop["error"]]))


def _all_flushed(reply: Sequence[Mapping[str, Any]]) -> list[Flushed]:
    if failures := [_describe_failure(hop) for hop in reply if hop["error"]]:
        raise TransferError("\n".join(["not everything was flushed", *failures]))
    return [_build(Flushed, hop) for hop in reply]


def _all_restored(reply: Sequence[Mapping[str, Any]]) -> list[Restored]:
    if failures := [it["error"] for each in reply for it in each["transfers"] if it["error"]]:
        raise TransferError("\n".join(["not everything was restored", *failures]))
    return [Restored._of(each) for each in reply]
