"""The test cluster itself does what the other tests rely on."""

import pytest

from support.cluster.client import cut_off
from support.cluster.images import REPOSITORY
from support.kube_server import wait

FETCH = """
import urllib.request
try:
    print(urllib.request.urlopen("http://files:8000/greeting", timeout=3).read().decode(), end="")
except OSError as error:
    print(error)
"""


def pod(name, image, script, claim=None):
    container = {"name": name, "image": image, "command": ["sh", "-c", script]}
    container["securityContext"] = {
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
    }
    security = {"runAsNonRoot": True, "fsGroup": 10001}
    security["seccompProfile"] = {"type": "RuntimeDefault"}
    spec = {"containers": [container], "securityContext": security}
    if claim:
        spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": claim}}]
        container["volumeMounts"] = [{"name": "data", "mountPath": "/data"}]
        container["readinessProbe"] = {"tcpSocket": {"port": 8000}, "periodSeconds": 1}
    return named("Pod", name, spec)


def named(kind, name, spec):
    metadata = {"name": name, "labels": {"app": name}}
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec}


@pytest.fixture(scope="module")
def fetch(namespace, image_tag):
    """A pod serves a file that it wrote to a volume, and another fetches it by a Service's name."""
    image = f"{REPOSITORY}-router:{image_tag}"
    serve = "cd /data && echo from $(id -u) > greeting && exec python -m http.server --bind ::"
    storage = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
    namespace.apply(
        named("PersistentVolumeClaim", "data", storage),
        named("Service", "files", {"selector": {"app": "server"}, "ports": [{"port": 8000}]}),
        pod("server", image, serve, claim="data"),
        pod("client", image, "exec sleep infinity"),
    )
    namespace.kubectl("wait", "--for=condition=Ready", "pods", "--all", "--timeout=120s")
    return lambda: namespace.kubectl("exec", "client", "--", "python", "-c", FETCH)


def test_a_pod_reaches_another_by_a_services_name_until_it_is_cut_off(namespace, fetch):
    wait(lambda: fetch() == "from 10001\n")
    assert "GET /greeting" in namespace.kubectl("logs", "server")
    with cut_off(namespace.get("pod", "server")):
        assert "timed out" in fetch()
    wait(lambda: fetch() == "from 10001\n")
