"""Builds the router's and the worker's image, under a tag that changes with the code.

`push` sends them to a registry. `install-local` loads the CPU variant into the kind or minikube
cluster of kubectl's current context, and installs the chart there.
"""

import argparse
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CHART = Path("deploy/helm")
TARGETS = ("router", "worker")
_RECIPE = ("deploy/Dockerfile", "deploy/requirements.py", "pyproject.toml", "constraints.txt")


def version(root: Path) -> str:
    chart = (root / CHART / "Chart.yaml").read_text()
    return str(re.findall(r"^appVersion: \"?([^\"\s]+)", chart, re.MULTILINE)[0])


def release_tag(root: Path, device: str) -> str:
    return version(root) + ("-cpu" if device == "cpu" else "")


def code_tag(root: Path, device: str, build_arguments: Sequence[str]) -> str:
    """The version, and a digest of what decides the images' content."""
    digest = hashlib.sha256(repr(list(build_arguments)).encode())
    for file in sorted([*(root / name for name in _RECIPE), *_sources(root)]):
        digest.update(f"{file.relative_to(root).as_posix()}\0".encode())
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return f"{release_tag(root, device)}-{digest.hexdigest()[:12]}"


def _sources(root: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(root / "src", followlinks=True):
        if Path(folder).name != "__pycache__":
            yield from (Path(folder, name) for name in names if not name.startswith("."))


def build_command(target: str, image: str, device: str, arguments: Sequence[str]) -> list[str]:
    """For docker, podman or buildah, in the repository's root."""
    recipe = ["--file", "deploy/Dockerfile", "--target", target, "--build-arg", f"DEVICE={device}"]
    return ["build", *recipe, *arguments, "--tag", image, "."]


def _run(*command: str) -> None:
    subprocess.run(command, cwd=ROOT, check=True)


def _read(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def _build(options: argparse.Namespace, repository: str, device: str) -> tuple[str, list[str]]:
    """Gives the tag and the images."""
    tag = options.tag or code_tag(ROOT, device, options.build_args)
    images = {target: f"{repository}-{target}:{tag}" for target in TARGETS}
    for target, image in images.items():
        _run(*options.docker, *build_command(target, image, device, options.build_args))
    return tag, list(images.values())


def push(options: argparse.Namespace) -> None:
    if not options.repository:
        sys.exit("name the repository: make images IMAGE=REGISTRY/splitserve")
    tag, images = _build(options, options.repository, options.device)
    for image in images:
        _run(*options.docker, "push", image)
        if not options.tag:
            released = image.removesuffix(tag) + release_tag(ROOT, options.device)
            _run(*options.docker, "tag", image, released)
            _run(*options.docker, "push", released)
    (ROOT / CHART / "image-tag").write_text(tag)


def _loader(context: str) -> list[str]:
    """The command that loads an archive of images into that context's cluster."""
    if context.startswith("kind-"):
        return ["kind", "load", "image-archive", "--name", context.removeprefix("kind-")]
    config = json.loads(_read("kubectl", "config", "view", "--minify", "--output=json"))
    extensions = config["contexts"][0]["context"].get("extensions", [])
    providers = [entry["extension"].get("provider") for entry in extensions]
    if context == "minikube" or "minikube.sigs.k8s.io" in providers:
        return ["minikube", "--profile", context, "image", "load"]
    sys.exit(
        f"kubectl's context is {context}, which is neither kind's nor minikube's. Choose another "
        "with `kubectl config use-context`, or push to a registry with `make images DEVICE=cpu`."
    )


def install_local(options: argparse.Namespace) -> None:
    context = _read("kubectl", "config", "current-context")
    load = _loader(context)
    for program in (load[0], "helm"):  # before the build, which takes minutes
        _read(program, "version")
    # In full, since podman would put a short name under `localhost/`.
    repository = "localhost/splitserve"
    tag, images = _build(options, repository, "cpu")
    for image in images:
        with tempfile.TemporaryDirectory() as folder:
            _run(*options.docker, "save", "--output", f"{folder}/image.tar", image)
            _run(*load, f"{folder}/image.tar")
    _run(
        *("helm", "upgrade", "--install", "splitserve", str(CHART), "--kube-context", context),
        *("--values", str(CHART / "examples/cpu.yaml"), "--wait", "--timeout", "15m"),
        *("--set-string", f"image.repository={repository},image.tag={tag}"),
        *options.helm_args,
    )


def main() -> None:
    commands = {"push": push, "install-local": install_local}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--repository", help="the images' name, before -router and -worker")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--tag", help="instead of the version and the code's digest")
    parser.add_argument("--docker", type=shlex.split, default="docker")
    parser.add_argument("--build-args", type=shlex.split, default="")
    parser.add_argument("--helm-args", type=shlex.split, default="")
    options = parser.parse_args()
    try:
        commands[options.command](options)
    except FileNotFoundError as error:
        sys.exit(f"{error.filename} is not installed, or not on PATH")
    except subprocess.CalledProcessError as error:
        sys.exit(f"`{shlex.join(error.cmd)}` failed with status {error.returncode}")


if __name__ == "__main__":
    main()
