"""A rank other than the first: it loads its shard, and runs the steps that it is told."""

import contextlib
import dataclasses
import gc
import threading
from collections import deque
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pathlib import Path

import torch

from splitserve.config import Config
from splitserve.core.errors import SplitserveError
from splitserve.engine.batch import Batch, greedy_sampling
from splitserve.engine.runner import RunnerOptions
from splitserve.kv_transfer.shards import Place
from splitserve.models.spec import load_spec
from splitserve.models.weights import SafetensorsWeights
from splitserve.worker.cores import pin_rank
from splitserve.worker.devices import memory_explained, runner_type
from splitserve.worker.ranks.collectives import join
from splitserve.worker.ranks.group import socket_path
from splitserve.worker.ranks.pool_service import PoolService
from splitserve.worker.slot import WorkerSlot


def serve_rank(config: Config, assignment: WorkerSlot) -> None:
    """Until the first rank has gone, or this one fails. The process must end when it does."""
    pin_rank(assignment.cores, assignment.ranks, assignment.rank)
    steps, calls = (Client(socket_path(assignment), "AF_UNIX") for _ in range(2))
    follower = _Follower(config.for_pool(assignment.pool), assignment, steps, calls)
    try:
        with memory_explained():
            follower.run()
    except (EOFError, ConnectionError):
        pass
    except SplitserveError as error:
        follower.reply((None, str(error)))
    except Exception as error:
        if _has_peer_gone(steps):  # and took a sum with it
            return
        follower.reply((None, f"{type(error).__name__}: {error}"))
        raise


def _has_peer_gone(steps: Connection) -> bool:
    """If any rank was lost, the first ends this one within the wait, and names the right one."""
    try:
        while steps.poll(0.5):
            steps.recv_bytes()
    except (EOFError, OSError):
        return True
    return False


class _Follower:
    """`RankedRunner` names the methods to call, and hears from all but `launch`."""

    def __init__(
        self, config: Config, assignment: WorkerSlot, steps: Connection, calls: Connection
    ) -> None:
        self._config, self._assignment, self._steps, self._calls = config, assignment, steps, calls
        self._launched: deque[tuple[Callable[[], object], int]] = deque()
        self._replying = threading.Lock()

    def run(self) -> None:
        self._device = self._steps.recv()
        self._ranks, self._abort = join(self._assignment, self._device)
        while True:
            method, arguments = self._steps.recv()
            getattr(self, method)(*arguments)

    def reply(self, message: object) -> None:
        with self._replying, contextlib.suppress(OSError):
            self._calls.send(message)

    def load(self, folder: Path, options: RunnerOptions) -> None:
        torch.set_num_threads(options.threads)
        spec = load_spec(folder, self._config.quantization)
        weights = SafetensorsWeights(folder, spec.quantisation)
        options = dataclasses.replace(options, ranks=self._ranks)
        self._runner = runner_type(self._device)(spec, weights, options)
        self._place = Place(self._ranks.index, self._ranks.share(spec.kv_heads).start)
        self._steps.send(None)

    def spare_bytes(self) -> None:
        self._steps.send(self._runner.spare_bytes())

    def allocate_pool(self, blocks: int) -> None:
        pool = self._runner.allocate_pool(blocks)
        self._service = PoolService(self._config, self._assignment, pool, self._place)
        self._service.start(self._calls, self.reply, self._abort)
        gc.freeze()  # or each full collection walks all that was imported, stalling every rank
        self._steps.send(None)

    def launch(self, batch: Batch) -> None:
        self._runner.launch(batch)
        touched_blocks = int(batch.block_tables.max(initial=0)) + 1
        self._launched.append((self._runner.sample(greedy_sampling(0)), touched_blocks))

    def finish(self) -> None:
        wait, touched_blocks = self._launched.popleft()
        wait()
        self._steps.send(None)
        self._service.pages.advance(touched_blocks)
