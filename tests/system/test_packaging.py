import importlib.metadata
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
LICENCE, LINK = "Apache-2.0", "https://www.apache.org/licenses/LICENSE-2.0"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist."""
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_a_wheel_built_from_the_sdist_holds_every_module_under_one_name(wheel):
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    package = ROOT / "src" / "splitserve"
    modules = [*package.glob("*.py"), *(f for d in package.iterdir() for f in d.rglob("*.py"))]
    assert {str(file.relative_to(package.parent)) for file in modules} <= packed
    assert "splitserve/router/core.py" in packed
    assert all(name.startswith("splitserve/") for name in packed)


def test_the_wheel_names_its_licence_by_identifier_and_link(wheel):
    (built,) = importlib.metadata.distributions(path=[str(wheel)])
    assert built.metadata["License-Expression"] == LICENCE
    assert f"License, {LINK}" in built.metadata.get_all("Project-URL")
    assert {LICENCE, LINK} <= set(built.read_text("licenses/LICENSE").split())


def test_the_chart_names_the_same_licence():
    annotations = yaml.safe_load((ROOT / "deploy/helm/Chart.yaml").read_text())["annotations"]
    assert annotations["artifacthub.io/license"] == LICENCE
    assert {"name": "License", "url": LINK} in yaml.safe_load(annotations["artifacthub.io/links"])
