"""A real Kubernetes control plane on loopback, with no machine to run a pod on."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import httpx
import pytest
import yaml

from splitserve.control.children import child
from splitserve.rpc.network import check_port

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy" / "helm"
EXAMPLES = [CHART / "values.yaml", *sorted(CHART.glob("examples/*.yaml"))]
_GROUPS = {"jobs": "batch/v1", "networkpolicies": "networking.k8s.io/v1"}
_GROUPS |= dict.fromkeys(("deployments", "replicasets", "statefulsets"), "apps/v1")
MERGE = {"Content-Type": "application/merge-patch+json"}


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(missing, reason=f"not on PATH: {', '.join(missing)}")


def free_port():
    return check_port("127.0.0.1", 0, "")


def open_crd(group, kind, version="v1"):
    """It takes any fields."""
    plural, anything = f"{kind.lower()}s", {"x-kubernetes-preserve-unknown-fields": True}
    version = {"name": version, "served": True, "storage": True}
    version["schema"] = {"openAPIV3Schema": {"type": "object"} | anything}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    # Which a group under k8s.io needs.
    approval = {"api-approved.kubernetes.io": "unapproved, for a test"}
    metadata = {"name": f"{plural}.{group}", "annotations": approval}
    return {"metadata": metadata, "spec": spec | {"versions": [version]}}


def wait(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never true: {condition.__code__}"
        time.sleep(0.1)
    return result


class KubeServer:
    def __init__(self, folder, controllers=""):
        self.folder, self._controllers = folder, controllers
        self.url, self._token = f"https://127.0.0.1:{free_port()}", secrets.token_hex(16)
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._token}"},
            verify=False,
            trust_env=False,
            timeout=60,
        )

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self._stack.callback(self.http.close)
            self._start_server()
            self.admin = self.kubeconfig(self._token, "default")
            if self._controllers:
                self._start(
                    *("kube-controller-manager", f"--kubeconfig={self.admin}", "--secure-port=0"),
                    *("--leader-elect=false", f"--controllers={self._controllers}"),
                )
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _start(self, *command):
        log = self.folder / f"{command[0]}.log"
        self._stack.enter_context(
            child(["sh", "-c", f'exec "$@" 2>"{log}"', "-", *command], None, 0)
        )

    def _start_server(self):
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._start(
            *("etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={store}", f"--advertise-client-urls={store}"),
            *(f"--listen-peer-urls={peers}", f"--initial-advertise-peer-urls={peers}"),
            f"--initial-cluster=default={peers}",
        )
        key, tokens = self.folder / "accounts.key", self.folder / "tokens.csv"
        subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
        tokens.write_text(f"{self._token},admin,admin,system:masters\n")
        self._start(
            *("kube-apiserver", f"--etcd-servers={store}", f"--cert-dir={self.folder}"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={self.url.rpartition(':')[2]}", "--endpoint-reconciler-type=none"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *(f"--service-account-issuer={self.url}", "--service-cluster-ip-range=10.0.0.0/16"),
        )

        def is_up():
            with contextlib.suppress(httpx.TransportError):
                return self.http.get("/readyz").is_success

        wait(is_up)

    def kubeconfig(self, token, namespace):
        file = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        server = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        context = {"cluster": "it", "user": "it", "namespace": namespace}
        content = {"apiVersion": "v1", "kind": "Config", "current-context": "it"}
        for kind, value in {
            "cluster": server,
            "user": {"token": token},
            "context": context,
        }.items():
            content[f"{kind}s"] = [{"name": "it", kind: value}]
        file.touch(0o600)
        file.write_text(json.dumps(content))
        return str(file)

    def define(self, crd):
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.http.post(path, json=crd).raise_for_status()
        as_helm = {"Accept": "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"}
        wait(lambda: crd["spec"]["names"]["plural"] in self.http.get("/apis", headers=as_helm).text)

    def namespace(self, security="restricted"):
        """Which refuses the pods that break that Pod Security Standard."""
        name = f"n{secrets.token_hex(4)}"
        labels = {f"pod-security.kubernetes.io/{mode}": security for mode in ("enforce", "warn")}
        metadata = {"name": name, "labels": labels}
        self.http.post("/api/v1/namespaces", json={"metadata": metadata}).raise_for_status()
        namespace = Namespace(self, name)
        namespace.create("serviceaccounts", {"metadata": {"name": "default"}})
        return namespace


class Namespace:
    def __init__(self, server, name):
        self.server, self.name = server, name

    def call(self, method, kind, path="", **options):
        """None if it is not there."""
        api = f"apis/{_GROUPS[kind]}" if kind in _GROUPS else "api/v1"
        url = f"/{api}/namespaces/{self.name}/{kind}/{path}".rstrip("/")
        response = self.server.http.request(method, url, **options)
        assert response.is_success or response.status_code == 404, response.text
        return response.json() if response.is_success else None

    def get(self, kind, name):
        return self.call("GET", kind, name)

    def list(self, kind, selector=""):
        return self.call("GET", kind, params={"labelSelector": selector})["items"]

    def create(self, kind, body, path="", **parameters):
        return self.call(
            "POST", kind, path, json=body, params={"fieldValidation": "Strict"} | parameters
        )

    def patch(self, kind, path, body, **parameters):
        return self.call("PATCH", kind, path, json=body, headers=MERGE, params=parameters)

    def delete(self, kind, name, **parameters):
        return self.call("DELETE", kind, name, params=parameters)

    def kubeconfig_of(self, account):
        reply = self.create("serviceaccounts", {"spec": {}}, f"{account}/token")
        return self.server.kubeconfig(reply["status"]["token"], self.name)

    def helm(self, *arguments, values=None, check=True):
        command = [*arguments, "--kubeconfig", self.server.admin, "--namespace", self.name]
        return helm(*command, values=values, check=check)

    def install(self, values, *arguments, release="splitserve"):
        """Or upgrade."""
        return self.helm("upgrade", "--install", release, CHART, *arguments, values=values)


def helm(*arguments, values=None, check=True):
    command = ["helm", *map(str, arguments), *["--values", "-"] * (values is not None)]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"KUBECONFIG": os.devnull, "KUBECACHEDIR": cache}  # not the user's
        done = subprocess.run(
            command, input=json.dumps(values), capture_output=True, text=True, env=env
        )
    assert not (check and done.returncode), done.stderr + done.stdout
    return done


def rendered(values=None, *arguments):
    """By kind and name."""
    text = helm("template", "splitserve", CHART, *arguments, values=values).stdout
    return {(o["kind"], o["metadata"]["name"]): o for o in yaml.safe_load_all(text) if o}
