"""Policies that tell the host what a checkpoint is.

End policy.py with `Identity = Policy = Checkpoints = export(Mine())`. Candidates and
verdicts are the types of `wit_world.imports.checkpoint_types`.
"""

from abc import abstractmethod
from collections.abc import Iterable

from wit_world import exports
from wit_world.imports import checkpoint_types as wit
from wit_world.imports import policy_types

from . import policy
from .errors import reporting_panics


def patterns(
    folders: Iterable[str] = (),
    *,
    files: Iterable[str] = (),
    signs: Iterable[str] = (),
    containers: Iterable[str] = (),
    steps: Iterable[str] = (),
    markers: Iterable[str] = (),
) -> wit.Patterns:
    """Globs for the names of checkpoints, and the names that a bucket gets last."""
    return wit.Patterns(
        list(folders),
        list(files),
        list(signs),
        list(containers),
        list(steps),
        list(markers),
        [],
    )


def files(candidate: wit.Candidate) -> list[tuple[wit.Part, wit.File]]:
    """Every file, with the part that has it."""
    return [(part, file) for part in candidate.parts for file in part.files]


def commit(
    chosen: Iterable[tuple[wit.Part, wit.File]],
    *,
    is_proven: bool = True,
    has_every_part: bool = False,
    series: str | None = None,
    step: list[int] | None = None,
    refers_to: Iterable[str] = (),
    is_pointer: bool = False,
    note: str = "",
) -> wit.Verdict:
    """Says that a save is complete, and is made of these files."""
    declaration = wit.Declaration(
        files=[wit.Choice(part.node, file.path) for part, file in chosen],
        is_proven=is_proven,
        has_every_part=has_every_part,
        series=series,
        step=step,
        refers_to=list(refers_to),
        is_pointer=is_pointer,
        note=note,
        extra=[],
    )
    return wit.Verdict_Commit(declaration)


def wait(reason: str, until: int | None = None) -> wit.Verdict:
    """Waits until some part changes, or else until `until`."""
    return wit.Verdict_Wait(wit.Wait(reason, until, []))


class CheckpointPolicy(policy.SyncPolicy):
    @abstractmethod
    def recognize(self, job: policy.Job) -> wit.Patterns:
        """Says which paths may be checkpoints. No pass copies those."""

    @abstractmethod
    def judge(self, job: policy.Job, now: int, candidate: wit.Candidate) -> wit.Verdict:
        """Says whether a save is complete, given what every node has of it."""


def export(judging: CheckpointPolicy) -> type:
    class Exports(exports.Checkpoints):
        @reporting_panics
        def recognize(self, job: policy_types.Job) -> wit.Patterns:
            return judging.recognize(policy.Job.of(job))

        @reporting_panics
        def judge(
            self, job: policy_types.Job, now: int, candidate: wit.Candidate
        ) -> wit.Verdict:
            return judging.judge(policy.Job.of(job), now, candidate)

    return type("Exports", (Exports, policy.export(judging)), {})
