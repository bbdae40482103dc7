"""Operations on checkpoints. Each node has a series of its own, and all share a sharded one."""

import time

from promises import Promise
from run import MARKER, REUSED_FROM, Run
from source import Source

SHARDED = "sharded"
# The next steps have more digits, so that their order is not that of their names.
FIRST_STEP = 8


def series_of(source: Source) -> str:
    return f"{source.own}/run"


def folders_of(source: Source, series: str) -> list[str]:
    """The numbered checkpoints that the node has not removed, oldest first."""
    names = {path.removeprefix(f"{series}/").split("/")[0] for path in source.below(series)}
    steps = [name.removeprefix("checkpoint-") for name in names - {"checkpoint-best"}]
    return [f"{series}/checkpoint-{step}" for step in sorted(steps, key=int)]


def next_folder(run: Run, series: str) -> str:
    run.steps[series] = run.steps.get(series, FIRST_STEP - 1) + 1
    return f"{series}/checkpoint-{run.steps[series]}"


def write_part(run: Run, source: Source, folder: str) -> None:
    run.report.log(f"  {source.name} writes its part of {folder}")
    source.save(f"{folder}/shard-{source.rank}.pt", source.content(run.size()))


def mark(run: Run, source: Source, folder: str) -> None:
    run.report.log(f"  {source.name} marks {folder}")
    source.save(f"{folder}/{MARKER}", f"{folder} is saved\n".encode())


def save_whole(run: Run, series: str, writers: list[Source]) -> str:
    folder = next_folder(run, series)
    for source in writers:
        write_part(run, source, folder)
        mark(run, source, folder)
    run.oracle.whole[series].add(run.steps[series])
    return folder


def remove_older(run: Run, source: Source, series: str) -> None:
    for folder in folders_of(source, series)[:-1]:
        run.report.log(f"  {source.name} removes {folder}")
        source.remove(folder)


def begin_every_series(run: Run) -> None:
    """A series' first checkpoint shows how many parts, and what marker, the later ones need."""
    save_whole(run, SHARDED, run.sources)
    for source in run.sources:
        save_whole(run, series_of(source), [source])


def save_checkpoint(run: Run) -> None:
    source = run.pick()
    save_whole(run, series_of(source), [source])
    if run.random.random() < 0.3:
        remove_older(run, source, series_of(source))


def save_sharded(run: Run) -> None:
    save_whole(run, SHARDED, run.sources)
    if run.random.random() < 0.3:
        for source in run.sources:
            remove_older(run, source, SHARDED)


def save_with_frozen_layers(run: Run) -> None:
    """Two large checkpoints differ only in the middle, so the second can reuse the first."""
    source = run.pick()
    series = series_of(source)
    frozen = source.content(REUSED_FROM)
    offset = run.random.randrange(len(frozen))
    for _ in range(2):
        folder = next_folder(run, series)
        run.report.log(f"  {source.name} writes {folder}, with new layers at {offset}")
        data = frozen[:offset] + source.content(5_000)[:5_000] + frozen[offset:]
        source.save(f"{folder}/shard-{source.rank}.pt", data)
        mark(run, source, folder)
        run.oracle.whole[series].add(run.steps[series])
        run.flush()


def save_best(run: Run) -> None:
    source = run.pick()
    folder = f"{series_of(source)}/checkpoint-best"
    if not source.below(folder):
        write_part(run, source, folder)
        mark(run, source, folder)
    save_whole(run, series_of(source), [source])


def crash_in_save(run: Run) -> None:
    source = run.pick()
    for _ in range(run.random.randint(1, 2)):
        write_part(run, source, next_folder(run, series_of(source)))


def disorder_times(run: Run) -> None:
    """An evaluator touches the old checkpoints, and the clock steps back before the new one."""
    source = run.pick()
    series = series_of(source)
    newest = save_whole(run, series, [source])
    run.report.log(f"  {source.name} makes {newest} seem the oldest")
    source.set_times(newest, time.time() - 86_400)
    for folder in folders_of(source, series)[:-1]:
        source.set_times(folder, time.time())


def rotate_too_early(run: Run) -> None:
    """A trainer removes its last checkpoint before the next one is finished."""
    source = run.pick()
    series = series_of(source)
    last = save_whole(run, series, [source])
    files = {path: source.data(path) for path in source.below(last)}
    run.flush()
    folder = next_folder(run, series)
    write_part(run, source, folder)
    remove_older(run, source, series)
    for hop in run.flush() if run.waits_for_markers else []:
        for path, data in files.items():
            if not hop.holds(path, data) and not run.oracle.may_be_pruned(path):
                run.broke(Promise.DELETING, f"{hop.lacks(path, data)}, while {folder} is held")
    mark(run, source, folder)
    run.oracle.whole[series].add(run.steps[series])


def save_without(run: Run, late: Source) -> str:
    """One node has not begun its part of a checkpoint when the others have marked theirs."""
    save_whole(run, SHARDED, run.sources)
    run.flush()
    folder = next_folder(run, SHARDED)
    for source in run.sources:
        if source is not late:
            write_part(run, source, folder)
            mark(run, source, folder)
    for hop in run.flush() if run.policy == "checkpoints" else []:
        if hop.name == "bucket" and f"{folder}/{MARKER}" in hop.entries:
            run.broke(Promise.WHOLE, f"{folder} has its marker in the bucket, and lacks a shard")
    return folder


def leave_out_a_shard(run: Run) -> None:
    late = run.pick()
    folder = save_without(run, late)
    if run.random.random() < 0.5:
        write_part(run, late, folder)
        mark(run, late, folder)
        run.oracle.whole[SHARDED].add(run.steps[SHARDED])
