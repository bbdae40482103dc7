"""The oldest versions that the package's extras allow."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "file", ["providers/node/kuberay/src/template.yaml", "examples/ray/nodeferry.yaml"]
)
def test_the_extra_leaves_the_ray_of_our_own_images_alone(file):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [ray] = project["optional-dependencies"]["ray"]
    [version] = set(re.findall(r"rayproject/ray:([\d.]+)", (ROOT / file).read_text()))
    assert version in Requirement(ray).specifier
