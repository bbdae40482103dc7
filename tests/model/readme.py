"""The README's own job, with three pods of which one restarts."""

import re
from contextlib import ExitStack
from pathlib import Path

from bucket import Bucket
from cluster import IMAGE, Container, Namespace
from home import Hop
from host import Host, Rig
from promises import Broken, Promise
from run import MARKER, Report
from source import Source
from waiting import wait_for

README = Path(__file__).resolve().parents[2] / "README.md"


def config(namespace: str, bucket: str) -> str:
    text: str = re.findall(r"```yaml\n(.*?)```", README.read_text(), re.DOTALL)[0]
    changes = {
        r'image: "[^"]+"': f'image: "{IMAGE}"',
        r"namespace: \w+": f"namespace: {namespace}",
        r"s3://\S+": bucket,
    }
    for pattern, replacement in changes.items():
        text, count = re.subn(pattern, replacement, text)
        assert count == 1, f"the README's job has {count} matches of {pattern}"
    return text


def train(container: Container, rank: int, life: int, steps: list[int]) -> Source:
    """Every pod and every life uses the same names, as copies of one program do."""
    source = Source(container, rank, life, on_change=lambda *_: None)
    for step in steps:
        train_step(source, step)
    return source


def train_step(source: Source, step: int) -> None:
    source.append("train.log", 500)
    source.save(f"checkpoint_{step}/model.pt", source.content(50_000))
    source.save(f"checkpoint_{step}/{MARKER}", b"")


def missing(bucket: Bucket, sources: list[Source]) -> list[str]:
    hop = Hop("bucket", bucket.objects())
    versions = [(path, source.data(path)) for source in sources for path in source.tree]
    return [hop.lacks(path, data) for path, data in versions if not hop.holds(path, data)]


def play(rig: Rig, report: Report) -> None:
    with ExitStack() as cleanup:
        namespace = Namespace(rig.namespace("readme"))
        cleanup.callback(namespace.close)
        bucket = Bucket(rig.minio_port, namespace.name, "tuning")
        host = Host(rig, "readme")
        cleanup.callback(host.kill_watch)
        host.configure(config(namespace.name, bucket.uri))
        host.must("up")
        host.start_watch()

        report.log("three pods train")
        containers = [namespace.container(pod) for pod in namespace.statuses()]
        assert len(containers) == 3
        sources = [train(container, rank, 0, [1, 2]) for rank, container in enumerate(containers)]
        host.must("flush")

        # The pod whose log has the plain name, since its next life writes over that.
        first_log = (host.results / "train.log").read_bytes()
        crashed = next(source for source in sources if source.data("train.log") == first_log)
        old = crashed.container
        report.log(f"{crashed.name} is killed, and starts again from the first step")
        old.kill()
        for source in sources:
            if source is not crashed:
                train_step(source, 3)
        restarted = train(namespace.container(old.pod, after=old), crashed.rank, 1, [1])
        sources.append(restarted)

        def has_new_log() -> bool:
            return Hop("bucket", bucket.objects()).holds("train.log", restarted.data("train.log"))

        report.log("the watch carries on with the new container")
        try:
            wait_for("the new train.log in the bucket", has_new_log, pause=0.5)
        except TimeoutError as error:
            report.fail([Broken(Promise.PROGRESS, str(error))])
        train_step(restarted, 2)

        outcome = host.down()
        report.log(f"down exits with {outcome.code}. {outcome.complaint()}")
        if outcome.code == 0 or old.pod not in outcome.complaint():
            report.fail([Broken(Promise.HOME, f"the restart of {old.pod} was not reported")])
        host.must("down", "--yes")
        report.fail(Broken(Promise.HOME, detail) for detail in missing(bucket, sources))
