"""Operations on a node's plain files, links and folders."""

import mmap
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from home import describe
from host import Outcome
from promises import Promise
from run import IN_MEMORY, REUSED_FROM, Run
from source import Source
from waiting import wait_for


def pick_log(run: Run) -> tuple[Source, str]:
    """Every node has a train.log, so all but one of those are conflicts."""
    source = run.pick()
    return source, run.random.choice(["train.log", f"{source.own}/metrics.csv"])


def pick_file(run: Run, source: Source) -> str:
    """A file of the node's own, which is written first if it is not there."""
    path = f"{source.own}/data/{run.random.choice('abc')}.bin"
    if path not in source.tree:
        save(run, source, path)
    return path


def save(run: Run, source: Source, path: str) -> None:
    data = source.content(run.size())
    run.report.log(f"  {source.name} saves {len(data)} bytes as {path}")
    source.save(path, data)


def append(run: Run) -> None:
    source, path = pick_log(run)
    run.report.log(f"  {source.name} appends to {path}")
    source.append(path, run.size())


def truncate(run: Run) -> None:
    source = run.pick()
    path = run.random.choice(["train.log", pick_file(run, source)])
    size = int(len(source.data(path)) * run.random.choice([0, 0.3, 0.9]))
    run.report.log(f"  {source.name} truncates {path} to {size} bytes")
    source.truncate(path, size)


def rotate_log(run: Run) -> None:
    source, path = pick_log(run)
    run.report.log(f"  {source.name} rotates {path}")
    source.append(path, 100)
    if f"{path}.1" in source.tree:
        source.rename(f"{path}.1", f"{path}.2")
    source.rename(path, f"{path}.1")
    source.append(path, 100)


def edit_long_log(run: Run) -> None:
    """A watch compares only the tail of a long log, so the flush has to find an edit before it."""
    source = run.pick()
    path = f"{source.own}/{run.unique('long')}.log"
    source.append(path, REUSED_FROM + 300_000)
    run.flush()
    offset = run.random.randrange(REUSED_FROM)
    run.report.log(f"  {source.name} changes byte {offset} of {path}, and appends to it")
    source.change_byte(path, offset)
    source.append(path, 100)
    # The watch may or may not have made its pass by then.
    time.sleep(run.random.uniform(0, 1))
    run.flush()


def save_in_place(run: Run) -> None:
    source = run.pick()
    save(run, source, pick_file(run, source))


def save_by_rename(run: Run) -> None:
    source = run.pick()
    path = pick_file(run, source)
    save(run, source, f"{path}.new")
    run.report.log(f"  {source.name} renames it to {path}")
    source.rename(f"{path}.new", path)


def remove_file(run: Run) -> None:
    source = run.pick()
    path = pick_file(run, source)
    run.report.log(f"  {source.name} removes {path}")
    source.remove(path)


def rename_folder(run: Run) -> None:
    source = run.pick()
    pick_file(run, source)
    name = f"{source.own}/{run.unique('data')}"
    run.report.log(f"  {source.name} renames {source.own}/data to {name}")
    source.rename(f"{source.own}/data", name)


def symbolic_link(run: Run) -> None:
    """Makes or repoints a link, or puts one in a file's place."""
    source = run.pick()
    target = pick_file(run, source).removeprefix(f"{source.own}/")
    path = f"{source.own}/latest"
    if run.random.random() < 0.3:
        path = f"{source.own}/{run.unique('was-a-file')}"
        save(run, source, path)
        run.flush()
    run.report.log(f"  {source.name} links {path} to {target}")
    source.symlink(path, target)


def hard_link(run: Run) -> None:
    source = run.pick()
    existing = pick_file(run, source)
    run.report.log(f"  {source.name} makes {source.own}/best.bin another name of {existing}")
    source.hard_link(f"{source.own}/best.bin", existing)


def empty_folder(run: Run) -> None:
    source = run.pick()
    path = f"{source.own}/{run.unique('empty')}"
    run.report.log(f"  {source.name} makes {path}")
    source.make_folder(path)


def save_slowly(run: Run) -> None:
    """Flushes when half of a save in place is written. The writer then finishes, or dies."""
    source = run.pick()
    path = f"{source.own}/model.pt"
    good = source.content(4_000)
    source.save(path, good)
    run.flush()
    with source.container.holding_open(path):
        source.open_paths.add(path)
        run.report.log(f"  {source.name} has {path} open, and has written half of it again")
        source.save(path, source.content(2_000))
        for hop in run.flush():
            if hop.entries.get(path) != good:
                copies = {name: describe(copy) for name, copy in hop.copies[path].items()}
                run.broke(Promise.KEPT, f"the {hop.name}'s whole {path} gave way: {copies}")
        if run.random.random() < 0.5:
            run.report.log(f"  {source.name} writes the rest")
            source.append(path, 2_500)
    source.open_paths.remove(path)


def shrink_repeatedly(run: Run) -> None:
    """`replaced/` keeps the first version, the largest and the three newest, and no more."""
    source = run.pick()
    path = f"{source.own}/{run.unique('state')}.bin"
    # It takes many flushes, so few runs have it.
    if run.random.random() > 0.3:
        return
    hops = []
    versions = {size: source.content(size) for size in [700, 900, 600, 500, 400, 300, 200]}
    first = source.content(800)
    for data in [first, *versions.values()]:
        run.report.log(f"  {source.name} saves {len(data)} bytes as {path}")
        source.save(path, data)
        hops = run.flush()
    expected = [first, *(versions[size] for size in [900, 500, 400, 300, 200])]
    for hop in hops:
        for data in expected:
            if not hop.holds(path, data):
                run.broke(Promise.KEPT, hop.lacks(path, data))
        if len(hop.copies[path]) > len(expected):
            run.broke(Promise.KEPT, f"the {hop.name} keeps too many: {list(hop.copies[path])}")


def write_through_map(run: Run) -> None:
    """The second write to a mapped page changes none of the file's times."""
    source = run.pick()
    path = f"{IN_MEMORY}/{run.unique('array')}.mapped"
    source.save(path, source.content(1_000))
    with (
        source.container.holding_open(path),
        (source.container.results / path).open("r+b") as file,
        mmap.mmap(file.fileno(), 0) as mapped,
    ):
        # One byte at a time, so that no reader can see half of a write.
        mapped[0] = ord("A")
        source.note_rewrite(path, bytes(mapped))
        # The host trusts no time within a second of its reading.
        changed = os.fstat(file.fileno()).st_ctime
        wait_for("the file's times to age", lambda: time.time() > changed + 1.1)
        run.flush()
        run.report.log(f"  {source.name} writes to the mapped {path} again")
        mapped[0] = ord("B")
        source.note_rewrite(path, bytes(mapped))
    run.flush()
    # The volume outlives the container, and the model starts each life with no files.
    source.remove(path)


@contextmanager
def repeating(action: Callable[[], None]) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(0.02):
            action()

    with ThreadPoolExecutor(1) as pool:
        repeated = pool.submit(repeat)
        try:
            yield
        finally:
            stop.set()
        repeated.result()


def flush_while_logging(run: Run) -> None:
    def write_lines() -> None:
        for source in run.sources:
            source.append("train.log", 1)

    def flush() -> Outcome:
        with repeating(write_lines):
            return run.host.flush()

    run.flush(flush)


def flush_while_renaming(run: Run) -> None:
    """The flush may fail. If it succeeds, each file is home under one of its names."""
    source = run.pick()
    names = [f"{source.own}/{run.unique('trial')}" for _ in range(2)]
    files = {f"{number}.bin": source.content(1_000) for number in range(3)}
    for name, data in files.items():
        source.save(f"{names[0]}/{name}", data)

    def rename() -> None:
        source.rename(names[0], names[1])
        names.reverse()

    def flush() -> Outcome:
        with repeating(rename):
            return run.host.flush()

    run.report.log(f"  {source.name} renames {names[0]} to {names[1]} and back, again and again")
    run.oracle.moving = {f"{folder}/{name}" for folder in names for name in files}
    for hop in run.try_flush(flush):
        for name, data in files.items():
            if not any(hop.holds(f"{folder}/{name}", data) for folder in names):
                run.broke(Promise.HOME, f"the {hop.name} has {name} in neither of {names}")
    run.oracle.moving = set()


def add_foreign_files(run: Run) -> None:
    """Someone else puts files beside the job's, and into a checkpoint that may be pruned later."""
    source = run.pick()
    series = f"{source.own}/run"
    folders = [source.own, f"{source.own}/data"]
    if series in run.steps:
        folders.append(f"{series}/checkpoint-{run.steps[series]}")
    # A file that is put into a folder just as the host swaps that folder cannot be saved.
    run.flush()
    for folder in folders:
        for hop in run.job.hops:
            path = f"{folder}/{run.unique('foreign')}"
            data = f"someone else wrote {path} on the {hop}\n".encode()
            run.report.log(f"  {data.decode().strip()}")
            run.write_foreign(hop, path, data)


def edit_copy(run: Run) -> None:
    """While no watch runs, someone edits a file on the first hop, and its node removes it."""
    source = run.pick()
    path = f"{source.own}/{run.unique('summary')}"
    save(run, source, path)
    run.flush(run.host.stop_watch)
    hop = run.job.hops[0]
    run.report.log(f"  someone edits {path} on the {hop}, and {source.name} removes it")
    run.write_foreign(hop, path, f"someone else edited {path}\n".encode())
    source.remove(path)
    run.host.start_watch()
