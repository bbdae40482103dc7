"""The manual's examples run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["python.md", "dask.md"])
def test_the_example_runs(page, tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    variables = os.environ | {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    subprocess.run([sys.executable, "-c", example], cwd=tmp_path, env=variables, check=True)
