"""The few calls that the controller makes to Kubernetes, on plain JSON."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from splitserve.core.errors import SplitserveError, StartupError

MANAGER = "splitserve-controller"
Json = dict[str, Any]
_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT_S = 5
_MERGE = "application/merge-patch+json"


class KubernetesError(SplitserveError):
    pass


class ConflictError(KubernetesError):
    """The object has changed or gone since it was read."""


class ClusterApi:
    """Of one RayCluster and its pods. Every call blocks."""

    def __init__(self, name: str) -> None:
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
        self._core, self._custom = client.CoreV1Api(api), client.CustomObjectsApi(api)
        self._name, self._namespace = name, namespace
        self._path = ("ray.io", "v1", namespace, "rayclusters", name)

    def cluster(self) -> Json:
        return _call(self._custom.get_namespaced_custom_object, *self._path)

    def pods(self) -> list[Json]:
        selector = f"ray.io/cluster={self._name}"
        found = _call(self._core.list_namespaced_pod, self._namespace, label_selector=selector)
        return list(found["items"])

    def patch_cluster(self, seen: Json, patch: Json) -> Json:
        """Unless it has changed since it was seen."""
        metadata = patch.get("metadata", {}) | {
            "resourceVersion": seen["metadata"]["resourceVersion"]
        }
        return _call(
            self._custom.patch_namespaced_custom_object,
            *self._path,
            patch | {"metadata": metadata},
            field_manager=MANAGER,
            field_validation="Strict",
            _content_type=_MERGE,
        )

    def label_pod(self, name: str, labels: dict[str, str]) -> None:
        patch = {"metadata": {"labels": labels}}
        _call(self._core.patch_namespaced_pod, name, self._namespace, patch, _content_type=_MERGE)

    def delete_pod(self, name: str) -> None:
        _call(self._core.delete_namespaced_pod, name, self._namespace)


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
        kind = ConflictError if error.status in (404, 409) else KubernetesError
        raise kind(f"Kubernetes refuses: {message}") from None
    except urllib3.exceptions.HTTPError as error:
        raise KubernetesError(f"Kubernetes does not answer: {error}") from None
