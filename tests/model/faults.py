"""Operations that kill, cut off, damage or swap a part of the system."""

import json
import threading
from collections.abc import Callable

import checkpoints
from cluster import IMAGE, Container
from host import Outcome
from promises import Promise
from run import POLICIES, Run
from source import Source
from waiting import wait_for


def flush_during(run: Run, fault: Callable[[], None]) -> None:
    """Injects a fault at some moment of a flush, which may then fail."""
    if run.unreported:
        # The fault could swallow the one report of a loss.
        run.flush()
    source = run.pick()
    path = f"{source.own}/{run.unique('weights')}.bin"
    run.report.log(f"  {source.name} saves {path}")
    source.save(path, source.content(600_000))
    timer = threading.Timer(run.random.uniform(0, 0.4), fault)

    def flush() -> Outcome:
        timer.start()
        try:
            return run.host.flush()
        finally:
            timer.join()

    run.try_flush(flush)


def kill_host(run: Run) -> None:
    run.host.start_watch()
    flush_during(run, run.host.kill_watch)
    if run.random.random() < 0.7:
        start_watch(run)


def start_watch(run: Run) -> None:
    run.report.log("  a watch runs")
    run.host.start_watch()


def kill_agents(run: Run) -> None:
    def kill() -> None:
        for source in run.sources:
            source.container.kill_agents()

    flush_during(run, kill)


def cut_off_bucket(run: Run) -> None:
    """The outage lasts until an operation needs a flush to succeed."""

    def cut() -> None:
        run.proxy.is_down = True

    if run.random.random() < 0.3:
        flush_during(run, cut)
    cut()


def swap_policy(run: Run) -> None:
    """Swaps to another policy, or back to the seed's own, which so has most of the run."""
    others = [policy for policy in POLICIES if policy != run.policy]
    run.set_policy(run.random.choice(others) if run.policy == run.job.policy else run.job.policy)
    if run.host.is_watching:
        run.host.must("reload")


def damage_records(run: Run) -> None:
    run.flush(run.host.stop_watch)
    cuts_tail = run.random.random() < 0.5
    share = run.random.random()
    damaged = []
    for folder in ["ledgers", "buckets/records"]:
        for path in sorted((run.host.state / folder).rglob("*")):
            if not path.is_file() or not (data := bytearray(path.read_bytes())):
                continue
            offset = int(len(data) * share)
            if cuts_tail:
                del data[offset:]
            else:
                data[offset] ^= 1
            run.report.log(f"  {folder} {'ends' if cuts_tail else 'has a bit flipped'} at {offset}")
            path.write_bytes(data)
            damaged.append(path)
    run.oracle.note_damage()

    def flush() -> Outcome:
        """A record whose version number is hit looks newer, and the host asks for its removal."""
        while True:
            outcome = run.host.flush()
            refused = [path for path in damaged if str(path) in outcome.complaint()]
            if not refused:
                return outcome
            run.report.log(f"  {refused[0]} is refused, and removed")
            refused[0].unlink()
            damaged.remove(refused[0])

    run.flush(flush)
    start_watch(run)


def check_status(run: Run, pod: str, condition: str) -> None:
    outcome = run.host.run("status", "--json")
    jobs = json.loads(outcome.stdout)
    states = [hop["state"] for job in jobs for hop in job["hops"] if hop["node"] == pod]
    run.report.log(f"  {pod} is {condition}, and status says {states}")
    if "ok" in states:
        run.broke(Promise.STATUS, f"status says ok for {pod}, which is {condition}")


def freeze_pod(run: Run) -> None:
    container = run.pick().container
    with container.frozen():
        check_status(run, container.pod, "frozen")


def begin_next_life(run: Run, old: Source, container: Container) -> None:
    """The new trainer saves its last step again, as one that resumed from the step before would."""
    if old in run.flushed:
        run.unreported.add(old.container.pod)
    new = run.new_source(container, old.rank, old.life + 1)
    run.sources[old.rank] = new
    if run.random.random() < 0.5:
        series = checkpoints.series_of(new)
        run.steps[series] -= 1
        checkpoints.save_whole(run, series, [new])


def pick_to_restart(run: Run) -> Source:
    """The kubelet waits twice as long before each restart, so a pod has one and is replaced."""
    source = run.pick()
    if source.container.pod in run.restarted:
        replace(run, source)
        source = run.sources[source.rank]
    run.restarted.add(source.container.pod)
    return source


def kill_container(run: Run) -> None:
    source = pick_to_restart(run)
    old = source.container
    run.report.log(f"  {source.name} is killed")
    old.kill()
    begin_next_life(run, source, run.namespace.container(old.pod, after=old))


def keep_container_down(run: Run) -> None:
    """An image that does not exist keeps the pod between restarts for as long as needed."""
    source = pick_to_restart(run)
    old = source.container
    if run.unreported:
        run.flush()
    run.report.log(f"  {source.name} is killed, and cannot start again")
    run.namespace.kubectl("set", "image", f"pod/{old.pod}", "main=testbed.local/absent:1")
    wait_for(
        f"{old.pod} to be down",
        lambda: "waiting" in run.namespace.statuses()[old.pod]["state"],
        pause=0.7,
    )
    check_status(run, old.pod, "down")
    for _ in range(2):
        if run.host.flush().code == 0:
            run.broke(Promise.HOME, f"a flush succeeded while {old.pod} was between restarts")
    run.namespace.kubectl("set", "image", f"pod/{old.pod}", f"main={IMAGE}")
    begin_next_life(run, source, run.namespace.container(old.pod, after=old))


def delete_pod(run: Run) -> None:
    """Where it matters to pruning, the pod is lost before it has begun its shard."""
    source = run.pick()
    if run.job.prune:
        checkpoints.save_without(run, source)
    replace(run, source)


def replace(run: Run, source: Source) -> None:
    run.report.log(f"  the pod of {source.name} is deleted, and `up` makes another")
    run.namespace.kubectl("delete", "pod", source.container.pod, "--force")
    source.container.kill()
    run.host.must("up")
    (pod,) = run.namespace.statuses().keys() - {other.container.pod for other in run.sources}
    begin_next_life(run, source, run.namespace.container(pod))
