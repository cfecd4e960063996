"""The gauges by which a gateway's endpoint picker chooses among routers."""

from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from splitserve.router.admission.quotas import Queue
from splitserve.router.telemetry.catalog import ENDPOINT_PICKER
from splitserve.router.workers.registry import WorkerRegistry


class PickerMetrics(Collector):
    def __init__(self, queue: Queue, workers: WorkerRegistry) -> None:
        self._queue, self._workers = queue, workers

    def collect(self) -> Iterator[Metric]:
        metrics, queue = ENDPOINT_PICKER.families(), self._queue
        metrics["num_requests_waiting"].add_metric([], queue.waiting_requests)
        metrics["num_requests_running"].add_metric([], queue.open_requests - queue.waiting_requests)
        # A prefill worker's free blocks are no room for an answer.
        pools = [each.report.blocks for each in self._workers.usable if each.info.role != "prefill"]
        total = sum(pool.total for pool in pools)
        usage = sum(pool.in_use for pool in pools) / total if total else 1
        metrics["kv_cache_usage_perc"].add_metric([], usage)
        yield from metrics.values()
