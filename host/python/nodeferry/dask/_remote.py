"""What runs on the scheduler and on workers. It travels by value, so it imports no nodeferry.

A task's facts are a dict, in which a missing key means that nobody knows.
"""

from __future__ import annotations

import asyncio
import json
import pickle
import time
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from distributed.diagnostics.plugin import SchedulerPlugin
from distributed.protocol.serialize import deserialize

HISTORY = "nodeferry-history"
# A task that holds the GIL keeps its worker from answering.
_WORKER_SECONDS = 3
_TEXT_ONLY = ["msgpack"]
_STATES = {
    "waiting": "waiting",
    "queued": "waiting",
    "no-worker": "waiting",
    "memory": "finished",
    "erred": "failed",
}

Facts = dict[str, Any]


class History(SchedulerPlugin):
    """Remembers how tasks ended, and which workers died under them."""

    name = HISTORY
    idempotent = True

    def __init__(self, most: int) -> None:
        self.most = most
        self.tasks: OrderedDict[Hashable, Facts] = OrderedDict()

    async def start(self, scheduler: Any) -> None:
        self.scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *_: Any, **event: Any) -> None:
        task = self.scheduler.tasks[key]
        facts = self.tasks.get(key, {})
        if start == "processing" and "deaths_before" in facts:
            # The scheduler counts deaths, and not workers that it retired.
            if task.suspicious > facts["deaths_before"]:
                facts["dead_worker"] = facts["worker"] | {"seen": time.time()}
            if finish == "released":
                facts["interrupted_on"] = facts.pop("worker")
        if finish in ("waiting", "processing"):
            # A key that was forgotten, and is submitted again, has a new task with no past.
            facts = _known(dead_worker=facts.get("dead_worker") if task.suspicious else None)
        if finish == "processing":
            facts |= {"worker": _worker(task.processing_on), "deaths_before": task.suspicious}
        elif finish in ("memory", "erred"):
            facts |= _known(state=_STATES[finish], duration=_computed(event.get("startstops")))
            if finish == "erred":
                facts = _failure(self.scheduler, task) | facts
        if facts:
            self.tasks[key] = facts
            self.tasks.move_to_end(key)
            if len(self.tasks) > self.most:
                self.tasks.popitem(last=False)
        else:
            self.tasks.pop(key, None)

    def log_event(self, topic: str, msg: Any) -> None:
        """A stolen task changes its worker with no transition."""
        if topic == "stealing" and msg[0] == "confirm" and msg[1] in self.tasks:
            self.tasks[msg[1]]["worker"] = _worker(self.scheduler.tasks[msg[1]].processing_on)


async def survey(
    keys: Sequence[Hashable], pending: Collection[Hashable], ask_worker: bytes, dask_scheduler: Any
) -> bytes:
    """The facts of each key, pickled whole: Dask's own serializer would visit every value."""
    history = getattr(dask_scheduler.plugins.get(HISTORY), "tasks", {})
    known = {key: dict(history.get(key, ())) for key in keys}
    questions: dict[Any, list[Hashable]] = {}
    for key, facts in known.items():
        task = dask_scheduler.tasks.get(key)
        if task is None or task.state == "released":
            if key in pending:
                # It is on its way here, and any history is of an earlier task with its key.
                known[key] = {"state": "waiting"}
            continue
        facts |= _known(state=_STATES.get(task.state))
        for worker in _witnesses(dask_scheduler, task, facts):
            questions.setdefault(worker, []).append(key)

    async def ask(worker: Any, asked: list[Hashable]) -> None:
        arguments = {"args": pickle.dumps((asked,)), "kwargs": pickle.dumps({})}
        try:
            call = dask_scheduler.rpc(worker.address).run(
                function=ask_worker, serializers=_TEXT_ONLY, **arguments
            )
            reply = (await asyncio.wait_for(call, _WORKER_SECONDS))["result"]
        except (OSError, asyncio.TimeoutError, KeyError):
            return
        where = _worker(worker)
        for key in asked:
            # Unless the worker says otherwise below, the task has yet to reach it.
            if getattr(dask_scheduler.tasks.get(key), "processing_on", None) is worker:
                known[key].setdefault("state", "waiting")
        for index, (state, duration) in json.loads(
            deserialize(reply.header, reply.frames, _TEXT_ONLY)
        ):
            facts = known[asked[index]]
            facts |= {"duration": duration, "worker": where}
            if facts.get("state") not in ("finished", "failed"):
                facts["state"] = state

    await asyncio.gather(*(ask(worker, asked) for worker, asked in questions.items()))
    return pickle.dumps(known)


def on_worker(keys: Iterable[Hashable], dask_worker: Any) -> str:
    """JSON, which the scheduler need not unpickle: the index, state and duration of known keys."""
    tasks = (dask_worker.state.tasks.get(key) for key in keys)
    answers = (task and _progress(task) for task in tasks)
    return json.dumps([(index, answer) for index, answer in enumerate(answers) if answer])


def _progress(task: Any) -> tuple[str, float | None] | None:
    """Only a worker knows whether a task that it was given has begun."""
    if task.state in ("executing", "long-running"):
        return "running", task.start_time and time.time() - task.start_time
    if task.state in ("waiting", "ready", "constrained"):
        return "waiting", None
    # A worker that only holds a copy has no such record.
    took = _computed(task.startstops)
    return None if took is None else ("running", took)


def _witnesses(scheduler: Any, task: Any, facts: Facts) -> list[Any]:
    """Adds what the scheduler knows to `facts`, and returns the workers that may know more."""
    if task.state == "processing":
        worker = task.processing_on
        facts["worker"] = _worker(worker)
        if task in worker.executing:
            since = max(0.0, time.time() - worker.last_seen)
            facts |= {"state": "running", "duration": worker.executing[task] + since}
        return [worker]
    if task.state == "erred":
        facts |= _failure(scheduler, task) | facts
    if "duration" in facts:
        return []
    if task.state == "erred":
        return [scheduler.workers[at] for at in task.erred_on or () if at in scheduler.workers]
    return list(task.who_has or ())


def _failure(scheduler: Any, task: Any) -> Facts:
    blamed = task.exception_blame or task
    # A retry leaves the text of the last traceback behind.
    traceback = blamed.traceback_text if blamed.traceback is not None else None
    facts = _known(exception=blamed.exception_text, traceback=traceback or None)
    if blamed is not task:
        facts["caused_by"] = blamed.key
    if not blamed.exception_text and isinstance(blamed.exception, bytes):
        # Bytes are the scheduler's own verdict. What a worker sent is never unpickled here.
        verdict = pickle.loads(blamed.exception)
        facts["exception"] = f"{type(verdict).__name__}: {verdict}"
        if last := getattr(verdict, "last_worker", None):
            times = (erred.timestamp for erred in scheduler.erred_tasks if erred.key == blamed.key)
            facts["dead_worker"] = _worker(last) | {"seen": next(times, None)}
            facts |= {"worker": facts["dead_worker"]} if blamed is task else {}
    elif blamed is task and len(task.erred_on or ()) == 1:
        [address] = task.erred_on
        alive = scheduler.workers.get(address)
        facts["worker"] = _worker(alive) if alive else {"address": address}
    return facts


def _worker(state: Any) -> Facts:
    return {"address": state.address, "name": state.name, "seen": time.time()}


def _computed(startstops: Sequence[Mapping[str, Any]] | None) -> float | None:
    runs = [run["stop"] - run["start"] for run in startstops or () if run["action"] == "compute"]
    return runs[-1] if runs else None


def _known(**values: Any) -> Facts:
    return {name: value for name, value in values.items() if value is not None}
