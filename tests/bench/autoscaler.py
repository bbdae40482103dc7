"""What `nodeferry.ray.NodeProvider` adds to a loop of each of Ray's autoscalers."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from plugins import crowded_namespace, unscheduled_pod
from report import Line, duration, quicker_than
from rig import Rig

HERE = Path(__file__).resolve().parent


def loop(rig: Rig) -> Iterator[Line]:
    tools = subprocess.check_output([HERE.parent / "python/install"], text=True).strip()
    count = rig.scaled(1000, least=10)
    package = HERE.parent.parent / "host/python"
    command = ["env", f"PYTHONPATH={package}", f"NODEFERRY_BINARY={rig.nodeferry}"]
    command += ["RAY_USAGE_STATS_ENABLED=0", f"{tools}/bin/python", "-B"]
    with crowded_namespace(rig) as namespace:
        command += [str(HERE / "timed_loop.py"), namespace, str(count), str(7 * rig.options.runs)]
        found = json.loads(rig.run(command, json.dumps({"spec": unscheduled_pod(0)["spec"]})))
    for version, loop in found.items():
        work = f"A loop of autoscaler {version} over {count:,} pods"
        asked = f"{loop['asked']:,} calls from Ray"
        alone = f"The API server's list alone {duration(loop['backend'])}"
        yield Line(f"{work}: {asked}", duration(loop["whole"]), alone)
        yield quicker_than("The same, added to the API server's time", loop["added"], 0.05)
        yield Line("The same, provider calls", str(loop["calls"]), "", "", "1", loop["calls"] == 1)
