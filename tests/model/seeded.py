"""Turns a seed into a sequence of operations, and plays it."""

from collections.abc import Callable
from contextlib import ExitStack

import checkpoints
import faults
import files
from host import Rig
from run import SIGNED_FROM, Report, Run


def flush(run: Run) -> None:
    run.flush()


# Each operation, and how often it comes in a round. Rounds are shuffled, and not drawn one
# operation at a time, so that a short run repeats little.
ROUND: dict[Callable[[Run], None], int] = {
    flush: 2,
    files.append: 3,
    files.truncate: 3,
    files.rotate_log: 2,
    files.edit_long_log: 1,
    files.save_in_place: 2,
    files.save_by_rename: 1,
    files.remove_file: 1,
    files.rename_folder: 1,
    files.symbolic_link: 2,
    files.hard_link: 2,
    files.empty_folder: 1,
    files.save_slowly: 1,
    files.shrink_repeatedly: 1,
    files.write_through_map: 1,
    files.flush_while_logging: 1,
    files.flush_while_renaming: 1,
    files.add_foreign_files: 1,
    files.edit_copy: 1,
    checkpoints.save_checkpoint: 3,
    checkpoints.save_sharded: 1,
    checkpoints.save_with_frozen_layers: 1,
    checkpoints.save_best: 1,
    checkpoints.crash_in_save: 1,
    checkpoints.disorder_times: 1,
    checkpoints.rotate_too_early: 1,
    checkpoints.leave_out_a_shard: 1,
    faults.kill_host: 1,
    faults.kill_agents: 1,
    faults.kill_container: 1,
    faults.keep_container_down: 1,
    faults.delete_pod: 1,
    faults.freeze_pod: 1,
    faults.cut_off_bucket: 1,
    faults.swap_policy: 2,
    faults.damage_records: 1,
}


def play(rig: Rig, report: Report, *, seed: int, steps: int) -> None:
    with ExitStack() as cleanup:
        run = Run(rig, seed, report, cleanup)
        run.start()
        checkpoints.begin_every_series(run)
        if run.job.straight:
            source = run.pick()
            source.save(f"{source.own}/base.bin", source.content(SIGNED_FROM))
        run.flush()
        operations: list[Callable[[Run], None]] = []
        for step in range(1, steps + 1):
            if not operations:
                operations = [each for each, times in ROUND.items() for _ in range(times)]
                run.random.shuffle(operations)
            operation = operations.pop()
            report.log(f"step {step}: {operation.__name__}")
            operation(run)
            for source in run.sources:
                report.fail(run.oracle.check_node(source))
        report.log("the end")
        run.finish()
