"""Runs where Dask is installed, for futures.py: `timed_describe.py FUTURES RUNS`."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from unittest.mock import patch

from distributed import Client, wait
from nodeferry.dask import NodeCluster, describe

CONFIG = {"cluster": "describe", "provider": {"plugin": "local"}, "node_types": {"worker": {}}}


def median_seconds(work: Callable[[], object], runs: int) -> float:
    seconds = []
    for _ in range(runs):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def main(count: int, runs: int) -> None:
    with (
        NodeCluster(CONFIG, n_workers=2, host="127.0.0.1", python=sys.executable) as dask,
        Client(dask) as client,
    ):
        client.wait_for_workers(2, 120)
        futures = client.map(abs, range(count))
        wait(futures)

        def checked() -> None:
            tasks = describe(futures)
            if sum(task.state == "finished" and bool(task.node) for task in tasks) != count:
                sys.exit("describe did not find every future finished, and on a node")

        api = dask.cluster._api
        with patch.object(api, "call", wraps=api.call) as calls:
            checked()
        found: dict[str, float] = {"listings": calls.call_count}
        found["with history"] = median_seconds(checked, runs)
        found["who_has"] = median_seconds(lambda: client.who_has(futures), runs)
        client.unregister_scheduler_plugin("nodeferry-history")
        found["without history"] = median_seconds(checked, runs)
    print(json.dumps(found))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
