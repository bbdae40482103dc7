"""The other ways in: a server, its file routes, Python, a far SSH host, and a pod's own tar."""

import dataclasses
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import links
import machines
import pods
import uploads
from contest import Contender, Run, contest
from copies import Tool, direction, nodeferry, peer_tools, race, whole_copy
from memory import Peaks
from report import Line, against
from rig import BenchError, Command, Rig
from serving import HERE, Server, serving
from stores import compare, into_folder

TENANT = "bench"
#: The rows time the copies, and not the pace that a tenant's default quotas set.
QUOTAS = {"request_rate": 100_000, "disk": "100GiB"}
#: Requests at once to the file routes, which is a tenant's default `transfers`.
AT_ONCE = 16


def inputs(rig: Rig) -> list[tuple[str, Path, bool]]:
    """Each one's name and folder, and whether it is large."""
    return [
        (rig.few_trials_name, rig.few_trials, False),
        (rig.small_checkpoint_name, rig.small_checkpoint, True),
    ]


def each_way(rig: Rig) -> Iterator[tuple[str, Path, bool, bool]]:
    """The same, first from the pod and then to it, which the last value tells."""
    for name, source, large in inputs(rig):
        for to_pod in (False, True):
            yield f"{name}, {direction(to_pod)}", source, large, to_pod


def through_server(rig: Rig) -> Iterator[Line]:
    adopted = {"selector": f"group={pods.MAIN}"}
    rule = {"resources": ["pods"], "verbs": ["get", "list"], "namespaces": [rig.namespace]}
    terms = {
        "kubernetes": {"kubeconfig": rig.environment["KUBECONFIG"]},
        "grants": {"kubernetes": [rule | adopted], "connect": {"pods": [rig.namespace]}},
        "quotas": QUOTAS,
    }
    provider = {"plugin": "kubernetes", "config": adopted}
    with serving(rig, [TENANT], terms) as server:
        token = server.token("--tenant", TENANT, "--role", "write")
        server.ask(token, "PUT", "/v1/clusters/bench", {"provider": provider})

        def served(route: str) -> Tool:
            command = ["env", f"NODEFERRY_TOKEN={token}", rig.nodeferry, "cp", "--route", route]
            return lambda source, copy: [*command, "--server", server.url, source, copy]

        tools = {
            "--server": served("auto"),
            "--server --route exec": served("exec"),
            "no server": nodeferry(rig, "cp"),
            "no server, `--route exec`": nodeferry(rig, "cp", "--route", "exec"),
        }
        # The server compiles its provider on first use.
        server.ask(token, "GET", "/v1/clusters/bench/nodes")
        for work, source, large, to_pod in each_way(rig):
            auto, by_exec, plain, plain_exec = contenders = [
                Contender(
                    name, partial(whole_copy, rig, tool, source, to_pod, not large), rig.peaks
                )
                for name, tool in tools.items()
            ]
            contest(rig, contenders)
            yield against(f"`--server`: {work}", auto, [plain], None)
            yield against("The same with `--route exec`", by_exec, [plain_exec], None)


class FileRoutes:
    """Moves a folder to and from a tenant's folder, by one curl with a request for each file."""

    def __init__(self, rig: Rig, server: Server, source: Path, large: bool) -> None:
        self.rig = rig
        self.server = server
        self.source = source
        self.check = rig.check_and_remove if large else rig.check_same
        self.token = server.token("--tenant", TENANT, "--role", "write")
        self.names = [path.relative_to(source) for path in source.rglob("*") if path.is_file()]

    def curl(self, folder: str, option: str, local: Path) -> Command:
        requests = self.rig.fresh()
        with requests.open("w") as file:
            for name in self.names:
                file.write(f'url = "{self.server.url}/v1/files?path={folder}/{name}"\n')
                file.write(f'{option} = "{local / name}"\n')
        flags = ["--no-progress-meter", "--fail", "--fail-early", "--create-dirs"]
        flags += ["--parallel", "--parallel-immediate", "--parallel-max", str(AT_ONCE)]
        flags += ["--oauth2-bearer", self.token, "--header", "Expect:"]
        return ["curl", *flags, "--config", requests]

    def stored(self, folder: str) -> Path:
        return self.server.folder / "state/files" / TENANT / folder

    def put(self) -> Run:
        folder = self.rig.fresh().name
        check = partial(self.check, self.source, self.stored(folder))
        return Run(self.curl(folder, "upload-file", self.source), check)

    def get(self) -> Run:
        folder, copy = self.source.name, self.rig.fresh()
        if not self.stored(folder).exists():
            self.rig.run(self.curl(folder, "upload-file", self.source))
        return Run(self.curl(folder, "output", copy), partial(self.check, self.source, copy))


def file_routes(rig: Rig) -> Iterator[Line]:
    def s5cmd(source: str, copy: str) -> Command:
        return ["s5cmd", "--numworkers", str(AT_ONCE), "cp", f"{source}/*", f"{copy}/"]

    def upload(source: Path) -> Run:
        bucket = uploads.new_bucket(rig)
        check = partial(uploads.check_and_drop, rig, source, bucket)
        return Run(s5cmd(str(source), f"s3://{bucket}"), check)

    # A transfer may still hold its place when curl, which has the answer, starts the next.
    quotas = QUOTAS | {"transfers": 2 * AT_ONCE}
    with serving(rig, [TENANT], {"quotas": quotas}) as server, uploads.minio(rig):
        for name, source, large in inputs(rig):
            routes = FileRoutes(rig, server, source, large)
            place = f"s3://{uploads.bucket_of(rig, source)}"
            ways: dict[str, tuple[Callable[[], Run], Callable[[], Run]]] = {
                "PUT": (routes.put, partial(upload, source)),
                "GET": (routes.get, partial(into_folder, rig, s5cmd, place, source, large)),
            }
            for method, (ours, peer) in ways.items():
                runs = {"nodeferry": ours, "s5cmd on MinIO": peer}
                yield compare(rig, f"`{method} /v1/files`: {name}", runs, None, Peaks())


def python(rig: Rig, interpreter: str, *arguments: str | Path) -> Run:
    """A run of timed_copy.py, which leaves Python's start and its imports out of the time."""
    package = HERE.parent.parent / "host/python"
    result = rig.fresh()
    command: Command = ["env", f"PYTHONPATH={package}", f"NODEFERRY_BINARY={rig.nodeferry}"]
    command = [*command, interpreter, "-B", HERE / "timed_copy.py", result, *arguments]
    return Run(command, own_seconds=lambda: float(result.read_text()))


def python_copies(rig: Rig) -> Iterator[Line]:
    def method(source: Path, to_pod: bool, large: bool) -> Run:
        run = whole_copy(rig, lambda *ends: ends, source, to_pod, keep=not large)
        ends = [str(end).removeprefix(f"{pods.MAIN}:") for end in run.command]
        name = "copy_to" if to_pod else "copy_from"
        timed = python(rig, sys.executable, name, pods.MAIN, *ends)
        return dataclasses.replace(timed, check=run.check)

    for work, source, large, to_pod in each_way(rig):
        runs: dict[str, Callable[[], Run]] = {
            "Python": partial(method, source, to_pod, large),
            "`nodeferry cp`": partial(
                whole_copy, rig, nodeferry(rig, "cp"), source, to_pod, not large
            ),
        }
        yield compare(rig, f"Python's `Cluster`: {work}", runs, None, Peaks())


def storage(rig: Rig) -> Iterator[Line]:
    tools = subprocess.check_output([HERE.parent / "python/install"], text=True).strip()
    copy_files = partial(python, rig, f"{tools}/bin/python")

    def to_folder(verb: str, place: str | Path, source: Path, large: bool) -> Run:
        copy = rig.fresh()
        check = partial(rig.check_and_remove if large else rig.check_same, source, copy)
        return dataclasses.replace(copy_files(verb, place, copy), check=check)

    def to_bucket(source: Path) -> Run:
        bucket = uploads.new_bucket(rig)
        check = partial(uploads.check_and_drop, rig, source, bucket)
        return dataclasses.replace(copy_files("to_s3", source, bucket), check=check)

    with uploads.minio(rig):
        for name, source, large in inputs(rig):
            ways: dict[str, tuple[Callable[[], Run], Callable[[], Run]]] = {
                "written": (
                    partial(to_folder, "to_storage", source, source, large),
                    partial(to_bucket, source),
                ),
                "read": (
                    partial(to_folder, "from_storage", source, source, large),
                    partial(to_folder, "from_s3", uploads.bucket_of(rig, source), source, large),
                ),
            }
            for way, (ours, peer) in ways.items():
                runs = {"nodeferry": ours, "pyarrow's S3 on MinIO": peer}
                work = f"{name}, {way} through `storage()`"
                yield compare(rig, work, runs, None if large else 2, Peaks())


def far_ssh(rig: Rig) -> Iterator[Line]:
    def run(tool: Tool, source: Path, push: bool, large: bool) -> Run:
        copy = rig.fresh()
        command = machines.copying(rig, tool, source, copy, push).command
        check = rig.check_and_remove if large else rig.check_same
        return Run(command, partial(check, source, copy))

    with links.far(reachable=machines.HOST) as link, machines.machine(rig, link) as tools:
        for name, source, large in inputs(rig):
            peer = "rsync -aW" if large else "rsync -az"
            for push, way in ((False, "from"), (True, "to")):
                runs: dict[str, Callable[[], Run]] = {
                    label: partial(run, tools[label], source, push, large)
                    for label in ("nodeferry", peer)
                }
                yield compare(rig, f"Far: {name}, {way} an SSH host", runs, None)


def by_tar(rig: Rig) -> Iterator[Line]:
    """The pod's `uname` names a processor for which there is no agent."""
    programs = rig.fresh()
    programs.mkdir()
    (programs / "uname").write_text('#!/bin/sh\n[ "$1" = -m ] && echo s390x || echo Linux\n')
    (programs / "uname").chmod(0o755)
    path = f"/data/{programs.relative_to(rig.folder)}:/usr/bin:/bin"
    pod = "foreign"

    def on_foreign(tool: Tool) -> Tool:
        def moved(place: str) -> str:
            return place.replace(f"{pods.MAIN}:", f"{pod}:", 1)

        return lambda source, copy: tool(moved(source), moved(copy))

    tools = {
        "nodeferry": on_foreign(nodeferry(rig, "cp")),
        "kubectl cp": on_foreign(peer_tools(rig)["kubectl cp"]),
    }
    try:
        pods.start(rig, pod, {pod: rig.folder}, agent=False, variables={"PATH": path})
        probe = on_foreign(nodeferry(rig, "cp", "--json"))
        copied = json.loads(rig.run(probe(pods.on_main(rig, programs), str(rig.fresh()))))
        if copied["routes"] != ["tar"]:
            raise BenchError(f"the copy took the routes {copied['routes']}, and not tar")
        for work, source, large, to_pod in each_way(rig):
            ours, *peers = race(rig, tools, source, to_pod, keep=not large)
            yield against(f"By tar: {work}", ours, peers, None)
    finally:
        pods.stop(rig, pod)
