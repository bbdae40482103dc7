"""`nodeferry.dask.describe`, against asking Dask alone for less."""

import json
import subprocess
from collections.abc import Iterator
from pathlib import Path

from report import Line, duration, quicker_than
from rig import Rig

HERE = Path(__file__).resolve().parent


def describe(rig: Rig) -> Iterator[Line]:
    tools = subprocess.check_output([HERE.parent / "python/install"], text=True).strip()
    count = rig.scaled(10_000, least=10)
    package = HERE.parent.parent / "host/python"
    command = ["env", f"PYTHONPATH={package}", f"NODEFERRY_BINARY={rig.nodeferry}"]
    command += [f"{tools}/bin/python", "-B", str(HERE / "timed_describe.py")]
    found = json.loads(rig.run([*command, str(count), str(rig.options.runs)]))
    ours, peer = found["with history"], found["who_has"]
    work = f"`describe` of {count:,} futures"
    listed = f"`Client.who_has` {duration(peer)}"
    yield Line(work, duration(ours), listed, f"{peer / ours:.2f}x", "< 2.00 s", ours < 2)
    yield quicker_than("The same, without the history", found["without history"], 2)
    listings = found["listings"]
    yield Line("The same, node listings", str(listings), target="1", met=listings == 1)
