"""What a test does to the cluster that it runs beside."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import threading

from scripts.images import CHART, ROOT
from support.cluster import images
from support.cluster.node import local_volume
from support.kube_server import wait

KERNELS = images.CACHE / "kernels"


class Namespace:
    """It refuses the pods that break the Pod Security Standard that it is given."""

    def __init__(self, cluster_folder, security="restricted"):
        self.name, self._cluster = f"n{secrets.token_hex(4)}", cluster_folder
        self._logs = cluster_folder / "kept-logs" / self.name
        self._logs.mkdir(parents=True)
        labels = {"pod-security.kubernetes.io/enforce": security}
        self.apply(_object("Namespace", self.name, labels=labels))
        wait(lambda: self.get("serviceaccount", "default"))
        self._closed = threading.Event()
        threading.Thread(target=self._keep_logs, daemon=True).start()

    def close(self):
        self._closed.set()
        self.kubectl("delete", "namespace", self.name, "--wait=false")
        self.kubectl("delete", "deployments,statefulsets,replicasets,jobs", "--all", "--wait=false")
        self.kubectl("delete", "pods", "--all", "--grace-period=1")

    def kubectl(self, *arguments, stdin=None, check=True):
        """Gives the output."""
        return self._run("kubectl", arguments, stdin, check)

    def helm(self, *arguments, values=None, check=True):
        arguments += ("--values", "-") * (values is not None)
        return self._run("helm", arguments, json.dumps(values), check)

    def install(self, values, *arguments, release="splitserve"):
        """Or upgrade, with examples/cpu.yaml under the values."""
        example = ("--values", ROOT / CHART / "examples/cpu.yaml")
        command = ("upgrade", "--install", release, ROOT / CHART, *example, *arguments)
        return self.helm(*command, values=values)

    def apply(self, *objects):
        self.kubectl("apply", "--filename=-", stdin="\n".join(map(json.dumps, objects)))

    def get(self, kind, name):
        """None if it is not there."""
        return json.loads(self.kubectl("get", kind, name, "--ignore-not-found", "-ojson") or "null")

    def list(self, kind, selector=""):
        return json.loads(self.kubectl("get", kind, f"--selector={selector}", "-ojson"))["items"]

    def claim(self, name, folder):
        """Makes a claim on a volume that is this folder, and gives its name."""
        volume = local_volume(f"{self.name}-{name}", folder, "")
        spec = {
            "volumeName": volume["metadata"]["name"],
            "storageClassName": "",
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": "1Gi"}},
        }
        volume["spec"]["claimRef"] = {"namespace": self.name, "name": name}
        self.apply(volume, _object("PersistentVolumeClaim", name) | {"spec": spec})
        return name

    def values(self, checkpoint, tag):
        """Values for these images, a copy of the checkpoint, and kernels that compile once."""
        models = self._cluster / "volumes" / self.name
        shutil.copytree(checkpoint, models / "model")
        subprocess.run(["chmod", "-R", "a+rX", models], check=True)
        KERNELS.mkdir(exist_ok=True)
        kernels = {"claimName": self.claim("kernels", KERNELS)}
        return {
            "image": {"repository": images.REPOSITORY, "tag": tag},
            "engine": {"model": "/models/model"},
            "modelCache": {"existingClaim": self.claim("models", models)},
            "workers": {
                "env": {"NUMBA_CACHE_DIR": "/kernels"},
                "volumes": [{"name": "test-kernels", "persistentVolumeClaim": kernels}],
                "volumeMounts": [{"name": "test-kernels", "mountPath": "/kernels"}],
            },
        }

    def kept_log(self, pod):
        """Of a pod that may be gone."""
        return "".join(log.read_text() for log in self._logs.glob(f"{pod}.*"))

    def save_logs(self, folder):
        """Of every container that ran here, and of the node."""
        shutil.rmtree(folder, ignore_errors=True)
        self._link_logs()
        shutil.copytree(self._logs, folder)
        (folder / "node").mkdir()
        for log in self._cluster.glob("*.log"):
            shutil.copy(log, folder / "node")
        for name, command in {"events": ["events"], "pods": ["describe", "pods"]}.items():
            (folder / f"{name}.txt").write_text(self.kubectl(*command, check=False))

    def _keep_logs(self):
        """The kubelet deletes a pod's logs with the pod."""
        while not self._closed.wait(1):
            self._link_logs()

    def _link_logs(self):
        with contextlib.suppress(FileNotFoundError):
            for log in self._cluster.glob(f"pod-logs/{self.name}_*/*/*.log"):
                _, pod, uid = log.parts[-3].split("_")
                with contextlib.suppress(FileExistsError):
                    os.link(log, self._logs / f"{pod}.{uid[:4]}.{log.parent.name}.{log.name}")

    def _run(self, program, arguments, stdin, check):
        command = [program, f"--namespace={self.name}", *map(str, arguments)]
        done = subprocess.run(command, input=stdin or "", capture_output=True, text=True)
        assert not (check and done.returncode), f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout + done.stderr * bool(done.returncode)


def _object(kind, name, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}


@contextlib.contextmanager
def cut_off(pod):
    """Drops all packets between it and other pods. The kubelet and the test still reach it."""
    address, table = pod["status"]["podIP"], f"inet cut_{secrets.token_hex(4)}"
    family = "ip6" if ":" in address else "ip"
    rules = f"""
        table {table} {{
            chain forward {{
                type filter hook forward priority 0
                {family} saddr {address} drop
                {family} daddr {address} drop
            }}
        }}
    """
    subprocess.run(["nft", "--file=-"], input=rules, text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", f"delete table {table}"], check=True)
