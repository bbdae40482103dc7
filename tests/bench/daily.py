"""`ls` and `port-forward`, against kubectl."""

import contextlib
import re
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pods
from contest import Contender, Run, contest
from report import Line, against
from rig import BenchError, Rig

PORT = 8265


def ls(rig: Rig) -> Iterator[Line]:
    for work, folder, flags in [
        ("`ls` of the trials' folders", rig.trials, []),
        (f"`ls -R` of {rig.trials_name}", rig.trials, ["-R"]),
    ]:
        place = pods.on_main(rig, folder)
        theirs = ["kubectl", "exec", pods.MAIN, "--", "ls", "-l", *flags, place.partition(":")[2]]
        kubectl = Contender("kubectl exec ls -l", partial(Run, theirs))
        ours = Contender("nodeferry", partial(Run, [rig.nodeferry, "ls", *flags, place]), rig.peaks)
        contest(rig, [ours, kubectl], rounds=3 * rig.options.runs)
        yield against(work, ours, [kubectl], 1.0)


@contextlib.contextmanager
def forwarding(rig: Rig, program: str) -> Iterator[str]:
    """Yields the URL at which `program` serves the main pod's port."""
    command = [program, "port-forward", pods.MAIN, f":{PORT}"]
    log = rig.fresh()
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=rig.folder, env=rig.environment, stdout=output) as process,
    ):
        try:
            while not (address := re.search(r"127\.0\.0\.1:\d+ ", log.read_text())):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    raise BenchError(f"{program} port-forward exited with {process.wait(0.05)}")
            yield f"http://{address[0].strip()}"
        finally:
            process.terminate()


def port_forward(rig: Rig) -> Iterator[Line]:
    def fetch(url: str, source: Path) -> Run:
        copy = rig.fresh()
        command = ["curl", "--silent", "--fail", "--create-dirs"]
        for file in source.iterdir():
            command += [f"{url}/{file.relative_to(rig.folder)}", "-o", str(copy / file.name)]
        return Run(command, lambda: rig.check_and_remove(source, copy))

    pages = rig.fresh()
    pages.mkdir()
    for number in range(100):
        (pages / f"page-{number}").write_text(f"{number}\n" * 1000)
    serve = ["httpd", "-p", f"127.0.0.1:{PORT}", "-h", "/data"]
    rig.run(["kubectl", "exec", pods.MAIN, "--", *serve])
    with forwarding(rig, rig.nodeferry) as our_url, forwarding(rig, "kubectl") as their_url:
        for work, source in [
            ("100 small pages", pages),
            (rig.small_checkpoint_name, rig.small_checkpoint),
        ]:
            ours = Contender("nodeferry", partial(fetch, our_url, source))
            kubectl = Contender("kubectl port-forward", partial(fetch, their_url, source))
            ours.named_by_target = kubectl.named_by_target = True
            contest(rig, [ours, kubectl])
            yield against(f"`port-forward`: {work}", ours, [kubectl], 1.0)
