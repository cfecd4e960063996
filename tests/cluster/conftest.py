"""These tests run beside a real cluster: `make test-cluster`."""

import os
import re
import shutil
from pathlib import Path

import pytest

from scripts.images import ROOT
from support.cluster import images
from support.cluster.client import Namespace

_namespaces = pytest.StashKey[list]()


@pytest.fixture(scope="session", autouse=True)
def cluster_folder():
    if "TEST_CLUSTER" not in os.environ:
        pytest.skip("it needs the cluster that `make test-cluster` starts")
    return Path(os.environ["TEST_CLUSTER"])


@pytest.fixture(scope="session")
def image_tag():
    """Of the images of this code, which the node has."""
    images.load(images.build())
    return images.tag_of()


@pytest.fixture(scope="session")
def next_image_tag(tmp_path_factory):
    """Of images with other code: there, `splitserve.IS_NEXT` is true."""
    root = tmp_path_factory.mktemp("next")
    for name in ("src", "deploy"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, root)
    with (root / "src/splitserve/__init__.py").open("a") as file:
        file.write("IS_NEXT = True\n")
    images.load(images.build(root))
    return images.tag_of(root)


@pytest.fixture(scope="module")
def namespace(cluster_folder, pytestconfig):
    """One for all the tests of a file, since an install takes long."""
    namespace = Namespace(cluster_folder)
    pytestconfig.stash[_namespaces] = [namespace]
    yield namespace
    pytestconfig.stash[_namespaces] = []
    namespace.close()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    for namespace in item.config.stash.get(_namespaces, []) if report.failed else []:
        folder = images.CACHE / "logs" / re.sub(r"\W+", "-", item.name)
        namespace.save_logs(folder)
        pods = namespace.kubectl("get", "pods", "--output=wide", check=False)
        report.sections.append(("pods", f"{pods}\nTheir logs and events are in {folder}"))
    return report
