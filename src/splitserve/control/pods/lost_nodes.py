"""Tells Ray which of its nodes have died.

Ray takes silence for death, and a node that it has given up ends itself once it is heard again. A
head that is cut off would so end every worker. Its own check is therefore set to a day, and a node
counts as dead when Kubernetes says that its pod has gone, or when its pod has a newer node.
"""

import asyncio
import logging
from collections.abc import Collection, Mapping

import grpc
import ray

from splitserve.control.pods.api import ClusterApi, KubernetesError
from splitserve.control.pods.node import POD_LABEL, STARTED_LABEL
from splitserve.control.pods.objects import has_ended
from splitserve.control.ray_calls import call_ray
from splitserve.control.ray_runtime import declare_dead

logger = logging.getLogger(__name__)
_PERIOD_S = 2


async def report_lost_nodes(api: ClusterApi) -> None:
    while True:
        try:
            await call_ray(_report, api)
        except (KubernetesError, ray.exceptions.RayError, grpc.RpcError) as error:
            logger.debug("cannot look for lost nodes: %s", error)
        await asyncio.sleep(_PERIOD_S)


def lost_nodes(labels: Mapping[str, Mapping[str, str]], pods: Collection[str]) -> list[str]:
    """`labels` are those of each node, by its id."""
    ours = [node for node in labels if POD_LABEL in labels[node]]
    ours.sort(key=lambda node: int(labels[node][STARTED_LABEL]))
    newest = {labels[node][POD_LABEL]: node for node in ours}
    alive = {node for pod, node in newest.items() if pod in pods}
    return [node for node in ours if node not in alive]


def _report(api: ClusterApi) -> None:
    # The nodes first, since one that joined after the pods were listed would seem to have none.
    labels = {node["NodeID"]: node["Labels"] for node in ray.nodes() if node["Alive"]}
    pods = {raw["metadata"]["name"] for raw in api.pods() if not has_ended(raw)}
    for node in lost_nodes(labels, pods):
        logger.info("a Ray node of %s has died", labels[node][POD_LABEL])
        declare_dead(node)
