"""The ec2 provider against Ray's own, on one moto server."""

import contextlib
import itertools
import json
import re
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from contest import Contender, Run, timed
from report import Line, against
from rig import BenchError, Rig

CLOUDS = Path(__file__).resolve().parent.parent / "clouds"
REGION = "us-east-1"
MACHINE = {"ImageId": "ami-12c6146b", "InstanceType": "m5.large"}
TYPE_TAG = "nodeferry-node-type"

Steps = list[list[object]]


@dataclass(frozen=True)
class Work:
    name: str
    #: Each is given the ids of the cluster's nodes.
    ours: Callable[[list[str]], list[str]]
    rays: Callable[[list[str]], Steps]
    #: How many nodes there must be afterwards, and how many of them with the tag.
    leaves: tuple[int, int]


class Moto:
    def __init__(self, rig: Rig, tools: Path, log: Path, endpoint: str) -> None:
        self.rig, self.tools, self.log, self.endpoint = rig, tools, log, endpoint
        self.variables = ["env", "AWS_ACCESS_KEY_ID=bench", "AWS_SECRET_ACCESS_KEY=not-a-secret"]
        self.variables += ["AWS_EC2_METADATA_DISABLED=true", "RAY_USAGE_STATS_ENABLED=0"]
        self.variables += [f"AWS_ENDPOINT_URL={endpoint}"]
        self.node_config: dict[str, object] = dict(MACHINE)

    def reset(self) -> None:
        """moto slows down as it fills, even with terminated instances."""
        urllib.request.urlopen(f"{self.endpoint}/moto-api/reset", b"").close()
        scope = f"AWS4-HMAC-SHA256 Credential=bench/20000101/{REGION}/ec2/aws4_request"
        form = b"Action=DescribeSubnets&Version=2016-11-15"
        request = urllib.request.Request(self.endpoint, form, {"Authorization": scope})
        with urllib.request.urlopen(request) as answer:
            subnet = re.findall(r"<subnetId>(.*?)<", answer.read().decode())[0]
        self.node_config["SubnetIds"] = [subnet]

    def calls(self) -> int:
        return self.log.read_text().count("POST / HTTP")

    def nodeferry(self, cluster: str, *arguments: str) -> list[str]:
        config = self.rig.scratch / f"{cluster}.json"
        provider = {"plugin": "ec2", "config": {"region": REGION, "endpoint": self.endpoint}}
        types = {"worker": {"config": self.node_config}}
        config.write_text(
            json.dumps({"cluster": cluster, "provider": provider, "node_types": types})
        )
        return [*self.variables, self.rig.nodeferry, "-f", str(config), *arguments]

    def ray(self, cluster: str, steps: Steps) -> float:
        command = [*self.variables, str(self.tools / "python"), str(CLOUDS / "ray_aws.py")]
        printed = self.rig.run([*command, REGION, cluster], json.dumps(steps))
        return float(json.loads(printed)["seconds"])

    def tags(self, cluster: str) -> dict[str, dict[str, str]]:
        """By node, as a machine with no memory of the cluster sees them."""
        command = ["env", f"XDG_STATE_HOME={self.rig.fresh()}"]
        listed = self.rig.run([*command, *self.nodeferry(cluster, "nodes", "--json")])
        return {node["id"]: node["tags"] for node in json.loads(listed)}


@contextlib.contextmanager
def moto(rig: Rig) -> Iterator[Moto]:
    tools = Path(subprocess.check_output([CLOUDS / "install"], text=True).strip())
    log = rig.fresh()
    command = [str(tools / "moto_server"), "-H", "127.0.0.1", "-p", "0"]
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=rig.environment, stdout=output, stderr=output) as server,
    ):
        try:
            while not (found := re.search(r"Running on (http://\S+:\d+)\s", log.read_text())):
                if server.poll() is not None:
                    raise BenchError(f"moto did not start\n{log.read_text()}")
                time.sleep(0.05)
            yield Moto(rig, tools, log, found[1])
        finally:
            server.kill()


def ec2(rig: Rig) -> Iterator[Line]:
    size = rig.scaled(100, least=2)
    look: list[object] = ["non_terminated_nodes", {}]
    clusters = (f"bench-{number}" for number in itertools.count())
    with moto(rig) as server:
        create: list[object] = ["create_node", server.node_config, {TYPE_TAG: "worker"}, 1]
        for work in [
            Work(f"list {size} nodes", lambda _: ["nodes"], lambda _: [["list"]], (size, 0)),
            Work(
                "create one more",
                lambda _: ["up", f"worker={size + 1}", "--no-wait"],
                lambda _: [look, create],
                (size + 1, 0),
            ),
            Work(
                "tag one",
                lambda ids: ["tag", ids[0], "stage=two"],
                lambda ids: [look, ["set_node_tags", ids[0], {"stage": "two"}]],
                (size, 1),
            ),
            Work(
                "terminate all",
                lambda _: ["down", "--yes"],
                lambda ids: [look, ["terminate_nodes", ids]],
                (0, 0),
            ),
        ]:
            yield from compare(server, work, size, clusters)


def compare(server: Moto, work: Work, size: int, clusters: Iterator[str]) -> Iterator[Line]:
    rig = server.rig
    # Ray times itself, so these only hold the times.
    ours, ray = (Contender(name, lambda: Run([])) for name in ("nodeferry", "Ray"))
    calls = {ours.name: 0, ray.name: 0}
    for number in range(rig.options.runs):
        for contender in [ray, ours] if number % 2 else [ours, ray]:
            server.reset()
            cluster = next(clusters)
            rig.run(server.nodeferry(cluster, "up", f"worker={size}", "--no-wait"))
            ids = list(server.tags(cluster))
            before = server.calls()
            if contender is ours:
                seconds = timed(rig, server.nodeferry(cluster, *work.ours(ids)), rig.peaks, False)
            else:
                seconds = server.ray(cluster, work.rays(ids))
            contender.seconds.append(seconds)
            calls[contender.name] = max(calls[contender.name], server.calls() - before)
            left = server.tags(cluster).values()
            if (len(left), sum("stage" in tags for tags in left)) != work.leaves:
                raise BenchError(f"{contender.name} did not {work.name}")
    for each in (ours, ray):
        print(f"    {each.name}: {' '.join(f'{s:.3f}' for s in each.seconds)}", file=sys.stderr)
    yield against(f"EC2: {work.name}", ours, [ray], 1)
    mine, theirs = calls[ours.name], calls[ray.name]
    yield Line("The same, API calls", str(mine), f"Ray {theirs}", "", "no more", mine <= theirs)
