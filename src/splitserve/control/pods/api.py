"""The few calls that the controller makes to Kubernetes, on plain JSON."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from splitserve.core.errors import SplitserveError, StartupError

Json = dict[str, Any]
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_S = 5
_MERGE = {"_content_type": "application/merge-patch+json", "field_manager": "splitserve-controller"}


class KubernetesError(SplitserveError):
    pass


class ConflictError(KubernetesError):
    """The object has changed or gone since it was read."""


class ClusterApi:
    """Of one Helm release. Every call blocks."""

    def __init__(self, release: str) -> None:
        settings = client.Configuration()
        try:
            if file := os.environ.get("KUBECONFIG"):
                config.load_kube_config(file, client_configuration=settings)
                context = config.list_kube_config_contexts(file)[1]["context"]
                namespace = context.get("namespace", "default")
            else:
                config.load_incluster_config(settings)
                namespace = _NAMESPACE_FILE.read_text().strip()
        except (config.ConfigException, OSError) as error:
            raise StartupError(
                f"ray_cluster is set, but Kubernetes is not found: {error}"
            ) from None
        settings.retries = 0  # the next round tries again, on what is true by then
        api = client.ApiClient(settings)
        self._core, self._apps = client.CoreV1Api(api), client.AppsV1Api(api)
        self._namespace, self._release = namespace, f"app.kubernetes.io/instance={release}"

    def worker_deployments(self) -> list[Json]:
        return self._list(self._apps.list_namespaced_deployment, "splitserve/part=worker")

    def pods(self) -> list[Json]:
        """Those of all the release's Deployments."""
        return self._list(self._core.list_namespaced_pod, "pod-template-hash")

    def patch_deployment(self, seen: Json, patch: Json) -> Json:
        """Unless it has changed since it was seen."""
        name, version = seen["metadata"]["name"], seen["metadata"]["resourceVersion"]
        patch = patch | {"metadata": patch["metadata"] | {"resourceVersion": version}}
        return _call(self._apps.patch_namespaced_deployment, name, self._namespace, patch, **_MERGE)

    def patch_pod(self, name: str, patch: Json) -> None:
        _call(self._core.patch_namespaced_pod, name, self._namespace, patch, **_MERGE)

    def _list(self, function: Callable[..., Any], selector: str) -> list[Json]:
        found = _call(function, self._namespace, label_selector=f"{self._release},{selector}")
        return list(found["items"])


def _call(function: Callable[..., Any], *arguments: object, **options: object) -> Json:
    try:
        response = function(
            *arguments, **options, _preload_content=False, _request_timeout=_TIMEOUT_S
        )
        return dict(json.loads(response.data))
    except client.ApiException as error:
        try:
            message = json.loads(error.body or "")["message"]
        except (ValueError, KeyError):
            message = error.reason
        if error.status == 401:  # a pod's token ends with the pod, so no later call would do
            raise SplitserveError("Kubernetes no longer knows this controller") from None
        kind = ConflictError if error.status in (404, 409) else KubernetesError
        raise kind(f"Kubernetes refuses: {message}") from None
    except urllib3.exceptions.HTTPError as error:
        raise KubernetesError(f"Kubernetes does not answer: {error}") from None
