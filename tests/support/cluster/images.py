"""Builds images with buildah, and loads them into the node. No registry is needed."""

import ast
import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import filelock
import yaml

from scripts.images import CHART, ROOT, TARGETS, build_command, code_tag

CACHE = (ROOT / ".tools").resolve() / "cluster"
REPOSITORY = "localhost/splitserve"
PAUSE = "localhost/pause:stand-in"
_BASE = "localhost/python:stand-in"
_LAYOUT = CACHE / "oci"
_PIP_SETTINGS = (
    *("index-url", "extra-index-url", "no-index", "find-links", "constraint"),
    *("cert", "client-cert", "trusted-host", "proxy", "timeout", "default-timeout"),
)


def build_stand_ins():
    """Gives those that the node needs."""
    redis = yaml.safe_load((ROOT / CHART / "values.yaml").read_text())["redis"]["image"]
    images = {"python": _BASE, "redis": f"docker.io/library/{redis}", "pause": PAUSE}
    context, recipe = CACHE / "stand-ins", Path(__file__).with_name("stand_ins.Dockerfile")
    with _building() as options:
        context.mkdir(exist_ok=True)
        if not (context / "debian.tar").exists():
            _bootstrap_debian(context / "debian.tar")
        shutil.copy(shutil.which("catatonit"), context)
        for target, image in images.items():
            _buildah("build", *options, "-f", recipe, "--target", target, "-t", image, context)
        return _export([images["redis"], PAUSE])


def tag_of(root=ROOT):
    return code_tag(root, "cpu", _build_arguments())


def images_of(root=ROOT):
    return [f"{REPOSITORY}-{target}:{tag_of(root)}" for target in TARGETS]


def build(root=ROOT):
    """The router and the CPU worker. It needs the network only when the requirements change."""
    images = images_of(root)
    with _building() as options:
        for target, image in zip(TARGETS, images, strict=True):
            if image not in _exported():
                arguments = [*_build_arguments(), *options]
                _buildah(*build_command(target, image, "cpu", arguments), cwd=root)
                _export([image])
    return images


def load(images):
    """Sends containerd only the layers that it lacks."""
    present = set(_ctr("content", "list", "--quiet").split())
    exported = _exported()
    manifests = [exported[image] for image in images]
    digests = set()
    for image, entry in zip(images, manifests, strict=True):
        entry["annotations"] = {"io.containerd.image.name": image}
        manifest = json.loads((_LAYOUT / _blob(entry["digest"])).read_text())
        digests |= {part["digest"] for part in (entry, manifest["config"], *manifest["layers"])}
    with tempfile.TemporaryDirectory() as folder:
        index = {"schemaVersion": 2, "manifests": manifests}
        Path(folder, "index.json").write_text(json.dumps(index))
        files = ["-C", folder, "index.json", "-C", _LAYOUT, "oci-layout"]
        command = ["tar", "-c", *files, *map(_blob, digests - present)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as archive:
            _ctr("images", "import", "-", stdin=archive.stdout)


def _blob(digest):
    return f"blobs/{digest.replace(':', '/')}"


def _exported():
    index = _LAYOUT / "index.json"
    entries = json.loads(index.read_text())["manifests"] if index.exists() else []
    return {e.get("annotations", {}).get("org.opencontainers.image.ref.name"): e for e in entries}


def _export(images):
    """Not by `push`, which would compress every layer again."""
    for image in images:
        container = _buildah("from", "--pull-never", image).strip()
        _buildah("commit", "--rm", container, f"oci:{_LAYOUT}:{image}")
    return images


def _bootstrap_debian(archive):
    with tempfile.TemporaryDirectory() as tree:
        packages = "--include=python3,python3-venv,ca-certificates,netbase"
        _run("debootstrap", "--variant=minbase", packages, "bookworm", tree)
        unwanted = ("--exclude=./dev/*", "--exclude=*.deb", "--exclude=./var/lib/apt/lists/*")
        _run("tar", "-c", "-f", f"{archive}.part", "-C", tree, *unwanted, ".")
    Path(f"{archive}.part").rename(archive)


def _pip_settings():
    """Where this machine's pip finds packages. The environment overrides the files."""
    lines = _run(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = {}
    for line in sorted(lines, key=lambda line: line.startswith(":env:")):
        key, _, value = line.partition("=")
        if (name := key.rpartition(".")[2]) in _PIP_SETTINGS:
            settings[name] = " ".join(ast.literal_eval(value).split())
    return settings


def _build_arguments():
    folders = _pip_settings().get("find-links", "").split()
    has_torch = any(any(Path(folder).glob("torch-*+cpu-*.whl")) for folder in folders)
    return [f"--build-arg=BASE_IMAGE={_BASE}", *["--build-arg=TORCH_CPU_INDEX="] * has_torch]


@contextlib.contextmanager
def _building():
    """Gives the options that show a build this machine's settings of pip and apt."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(CACHE / "lock"), tempfile.TemporaryDirectory() as folder:
        _buildah("rm", "--all")  # what a killed build left
        settings, pip, apt = _pip_settings(), Path(folder, "pip"), Path(folder, "apt")
        pip.write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
        apt.write_text(_run("apt-config", "dump", "--no-empty", "Acquire"))
        mounts = {"/etc/pip.conf": pip, "/etc/apt/apt.conf": apt}
        for name, value in settings.items():
            for word in value.split():
                path = Path(word.removeprefix("file://"))
                if path.is_absolute() and path.exists():
                    path = path.parent if name.endswith("index-url") else path  # with its files
                    mounts[path] = path
        volumes = [f"--volume={source}:{target}:ro" for target, source in mounts.items()]
        yield ["--layers", "--isolation=chroot", "--pull-never", *volumes]


def _buildah(*arguments, **options):
    storage = (f"--root={CACHE}/buildah", "--runroot=/run/buildah", "--storage-driver=overlay")
    config = Path("/run/buildah.conf")  # or it makes /etc/cni
    config.write_text('[network]\nnetwork_config_dir = "/run/cni"\n')
    return _run("env", f"CONTAINERS_CONF={config}", "buildah", *storage, *arguments, **options)


def _ctr(*arguments, **options):
    return _run("ctr", "--namespace=k8s.io", *arguments, **options)


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert not done.returncode, f"{command} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}"
    return done.stdout
