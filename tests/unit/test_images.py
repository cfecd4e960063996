"""`make images` and `make install-local`, against programs that only record their arguments."""

import json
import os
import runpy
import shutil
import subprocess
import sys

import pytest

from scripts.images import ROOT, code_tag, version

RECORDER = """#!/bin/sh
echo "${0##*/} $*" >> "$CALLS"
case "${0##*/} $*" in
    $FAILING) exit 3 ;;
    "kubectl config current-context") echo "$CONTEXT" ;;
    "kubectl config view"*) echo "$VIEW" ;;
esac
"""
VERSION = version(ROOT)


@pytest.fixture
def clone(tmp_path):
    root = tmp_path / "clone"
    for name in ("deploy", "scripts"):
        shutil.copytree(ROOT / name, root / name, ignore=shutil.ignore_patterns("image-tag"))
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, root)
    for name in ("src/splitserve", "router"):
        (root / name).mkdir(parents=True)
        (root / name / "__init__.py").touch()
    (root / "src/splitserve/router").symlink_to("../../router")
    return root


@pytest.fixture
def make(clone, tmp_path):
    """Gives the error, if it failed, and the calls."""
    programs, calls = tmp_path / "bin", tmp_path / "calls"
    programs.mkdir()
    for name in ("docker", "podman", "kubectl", "kind", "minikube", "helm"):
        (programs / name).write_text(RECORDER)
        (programs / name).chmod(0o755)

    def make(*arguments, context="", provider=None, failing=""):
        calls.write_text("")
        extensions = {"extensions": [{"extension": {"provider": provider}}]} if provider else {}
        env = {"PATH": f"{programs}:{os.environ['PATH']}", "CALLS": str(calls)}
        env |= {"CONTEXT": context, "FAILING": failing}
        env["VIEW"] = json.dumps({"contexts": [{"context": extensions}]})
        command = ["make", f"PYTHON={sys.executable}", *arguments]
        done = subprocess.run(command, cwd=clone, env=env, capture_output=True, text=True)
        return done.stderr if done.returncode else None, calls.read_text().splitlines()

    return make


def last_words(calls, start):
    return [call.split()[-1] for call in calls if call.startswith(start)]


@pytest.mark.parametrize(
    "file", ["src/splitserve/__init__.py", "router/new.py", "constraints.txt", "deploy/Dockerfile"]
)
def test_the_tag_changes_with_the_code(clone, file):
    before = code_tag(clone, "cuda", [])
    with (clone / file).open("a") as changed:
        changed.write("#\n")
    assert code_tag(clone, "cuda", []) != before


def test_the_tag_changes_with_the_build_and_not_with_the_chart_or_caches(clone):
    before = code_tag(clone, "cuda", [])
    (clone / "router/__pycache__").mkdir()
    for name in ("router/__pycache__/a.pyc", "deploy/helm/image-tag", "deploy/helm/values.yaml"):
        (clone / name).write_text("other")
    assert code_tag(clone, "cuda", []) == before
    assert code_tag(clone, "cpu", []) != before
    assert code_tag(clone, "cuda", ["--build-arg", "BASE_IMAGE=other"]) != before


@pytest.mark.parametrize("device, released", [("cuda", VERSION), ("cpu", f"{VERSION}-cpu")])
def test_images_are_pushed_under_the_charts_tag_and_the_version(make, clone, device, released):
    error, calls = make("images", "IMAGE=host:5000/it", f"DEVICE={device}", "DOCKER=podman")
    tag = (clone / "deploy/helm/image-tag").read_text()
    assert not error and tag == code_tag(clone, device, [])
    assert last_words(calls, "podman push") == [
        f"host:5000/it-{target}:{each}"
        for target in ("router", "worker")
        for each in (tag, released)
    ]
    for call, target in zip(calls, ("router", "worker"), strict=False):
        assert f"--target {target} --build-arg DEVICE={device} " in call
        assert call.endswith(f"--tag host:5000/it-{target}:{tag} .")


def test_a_given_tag_is_the_only_one_pushed(make, clone):
    _, calls = make("images", "IMAGE=it", "TAG=mine", "BUILD_ARGS=--build-arg BASE_IMAGE=b")
    assert last_words(calls, "docker push") == ["it-router:mine", "it-worker:mine"]
    assert "--build-arg BASE_IMAGE=b" in calls[0]
    assert (clone / "deploy/helm/image-tag").read_text() == "mine"


def test_the_chart_keeps_its_tag_when_a_push_fails(make, clone):
    error, _ = make("images", "IMAGE=it", failing="docker push it-worker*")
    assert "`docker push it-worker:" in error
    assert not (clone / "deploy/helm/image-tag").exists()


@pytest.mark.parametrize(
    "arguments, message", [([], "name the repository"), (["IMAGE=it", "DEVICE=tpu"], "'tpu'")]
)
def test_bad_arguments_build_nothing(make, arguments, message):
    error, calls = make("images", *arguments)
    assert message in error and not calls


@pytest.mark.parametrize(
    "context, provider, load",
    [
        ("kind-dev", None, "kind load image-archive --name dev "),
        ("minikube", None, "minikube --profile minikube image load "),
        ("second", "minikube.sigs.k8s.io", "minikube --profile second image load "),
    ],
)
def test_one_command_builds_loads_and_installs(make, clone, context, provider, load):
    error, calls = make("install-local", "ARGS=--set a=b", context=context, provider=provider)
    tag = code_tag(clone, "cpu", [])
    assert not error
    assert sum("build" in call and "DEVICE=cpu" in call for call in calls) == 2
    saves = [call.split()[-2:] for call in calls if call.startswith("docker save")]
    assert [image for _, image in saves] == [
        f"localhost/splitserve-{target}:{tag}" for target in ("router", "worker")
    ]
    assert last_words(calls, load) == [archive for archive, _ in saves]
    assert calls[-1] == (
        f"helm upgrade --install splitserve deploy/helm --kube-context {context} "
        "--values deploy/helm/examples/cpu.yaml --wait --timeout 15m "
        f"--set-string image.repository=localhost/splitserve,image.tag={tag} --set a=b"
    )


@pytest.mark.parametrize(
    "context, failing, message",
    [("production", "", "neither kind's nor minikube's"), ("kind-a", "helm *", "`helm version`")],
)
def test_nothing_is_built_for_an_install_that_cannot_work(make, context, failing, message):
    error, calls = make("install-local", context=context, failing=failing)
    assert message in error
    assert not last_words(calls, ("docker", "helm upgrade"))


def test_each_image_has_its_own_requirements():
    files = runpy.run_path(str(ROOT / "deploy/requirements.py"))["requirement_files"](ROOT)
    for package, expected in {
        "torch": {"worker-cpu.txt", "worker-cuda.txt", "constraints.txt"},
        "nixl-cu13": {"worker-cpu.txt", "worker-cuda.txt", "constraints.txt"},
        "nixl-cu12": set(),
        "fla-core": {"worker-cuda.txt"},
    }.items():
        assert {name for name, text in files.items() if f"\n{package}" in text} == expected
