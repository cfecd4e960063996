"""Runs a command beside a real Kubernetes of one node, which ends with the command.

The command shares the node's network, so it reaches pods and Services and nothing else.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.cluster import images, node, sandbox

PROGRAMS = (
    *("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler", "kube-proxy"),
    *("kubelet", "kubectl", "helm", "coredns", "openssl", "containerd", "runc", "nft", "ip"),
    *("buildah", "debootstrap", "catatonit"),
)
_ITSELF = (sys.executable, "-m", "support.cluster")


def _install_programs():
    installer = images.ROOT / "scripts/install-tools"
    if status := subprocess.call(
        [installer, *PROGRAMS, *["cni-plugins"] * (not node.cni_folder())]
    ):
        sys.exit(status)


def _use(folder):
    """Points the tools at the cluster, and keeps their files in its folder."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ.update(TEST_CLUSTER=str(folder), KUBECONFIG=f"{folder}/kubeconfig")
    for name in ("KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"):
        os.environ[name] = f"{folder}/{name.lower()}"


@contextlib.contextmanager
def _step(name):
    began_s = time.monotonic()
    print(f"{name} ...", end="", file=sys.stderr, flush=True)
    yield
    print(f" {time.monotonic() - began_s:.0f} s", file=sys.stderr)


def _boot(folder, network, command):
    """As process 1, which inherits every orphan, and whose end kills all the rest."""
    sandbox.divert_writes(folder)
    with _step("Building the stand-ins for Python's, Redis's and the pause image"):
        built = images.build_stand_ins()
    with _step("Building the router's and the worker's image"):
        built += images.build()
    sandbox.leave_network()
    _use(folder)
    with _step("Starting the cluster"):
        cluster = node.Node(folder, network)
        try:
            cluster.start_runtime()
            with ThreadPoolExecutor() as pool:
                loading = pool.submit(images.load, built)
                cluster.start_kubernetes()
                loading.result()
        except Exception:
            subprocess.run(["tail", *folder.glob("*.log")])
            raise
    (folder / "ready").touch()
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C reaches the command too
    process = subprocess.Popen(command)
    while (ended := os.wait())[0] != process.pid:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    return status if status >= 0 else 128 - status


def _join(folder, command, is_online):
    if not (folder / "ready").exists():
        sys.exit(f"no cluster is ready in {folder}")
    namespaces = ["--mount", "--pid", "--ipc", "--uts", *["--net"] * (not is_online)]
    if not is_online:
        _use(folder)
    os.environ["TMPDIR"] = f"{folder}/tmp"
    target = str(sandbox.first_process(folder))
    os.execvp("nsenter", ["nsenter", "-t", target, *namespaces, f"--wdns={Path.cwd()}", *command])


def main():
    parser = argparse.ArgumentParser("scripts/in-cluster", description=__doc__)
    parser.add_argument("--name", default=str(os.getpid()), help="for --join")
    parser.add_argument("--ipv6", action="store_true", help="give pods only IPv6 addresses")
    parser.add_argument("--join", metavar="NAME", help="use that running cluster")
    parser.add_argument("--load", action="store_true", help="with --join: load this code's images")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.inside:
        if options.load:
            images.load(images.build())
            return print(images.tag_of())
        return _boot(options.inside, node.IPV6 if options.ipv6 else node.IPV4, options.command)
    if not (options.command or (options.join and options.load)):
        parser.error("name a command")
    folder = sandbox.folder_of(options.join or options.name)
    inside = [*_ITSELF, f"--inside={folder}"]
    if options.join:
        return _join(folder, [*inside, "--load"] if options.load else options.command, options.load)
    if folder.exists():
        sys.exit(f"{folder} exists: end that cluster, or choose another --name")
    if reason := sandbox.obstacle():
        return print(f"SKIPPED: this machine cannot run the test cluster: {reason}")
    _install_programs()
    return sandbox.run(folder, [*inside, *["--ipv6"] * options.ipv6, *options.command])


if __name__ == "__main__":
    sys.exit(main())
