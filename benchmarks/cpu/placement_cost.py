"""The time to place a long prompt among many busy workers, which are made up."""

import random
import time
from array import array

import numpy as np

from benchmarks.cpu.instant_engine import REPORT
from benchmarks.table import figure
from splitserve.config import Config
from splitserve.core.holding import Holding
from splitserve.router.placement.facts import RequestFeatures
from splitserve.router.placement.load import WorkerLoad
from splitserve.router.placement.prefixes import Prefix
from splitserve.router.routing.candidates import Candidates
from splitserve.router.routing.dispatch import Dispatcher
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.rpc.channels import Channels
from splitserve.v1 import decode_pb2 as pb

_PLACEMENTS = 2000


def placement_rows(
    chain: list[bytes], held: dict[str, Holding], block_size: int
) -> list[list[str]]:
    """`held` is by boot id. Every fourth worker is a prefill worker."""
    rng, dispatcher = (
        random.Random(0),
        Dispatcher(Config(), WorkerRegistry("", Channels(Config()), 1), None),
    )
    made = [_connection(boot_id, i % 4 == 0, block_size, rng) for i, boot_id in enumerate(held)]
    connections = {connection.worker: connection for connection in made}
    found = Candidates(connections)
    holdings, tokens, times_ms = (
        dict(zip(connections, held.values(), strict=True)),
        len(chain) * block_size,
        [],
    )
    for _ in range(_PLACEMENTS):
        features = RequestFeatures(shape="long_input", prompt_tokens=tokens + 1, output_tokens=256)
        prefixes = {made[0].worker.kv_key: Prefix(chain, holdings, cacheable=True)}
        began_s = time.perf_counter()
        drawn = dispatcher.placer.draw(found.index)
        assignment = dispatcher.choose(found, drawn, features, prefixes)
        times_ms.append((time.perf_counter() - began_s) * 1e3)
        assignment.end(array("i"), "")
    name = f"placement: P99 among those workers (median {np.median(times_ms):.2f} ms)"
    return [figure(name, float(np.percentile(times_ms, 99)), " ms")]


def _connection(
    boot_id: str, prefills: bool, block_size: int, rng: random.Random
) -> WorkerConnection:
    info = pb.WorkerInfo(
        id=boot_id,
        role="prefill" if prefills else "decode",
        fingerprint={"block_size": str(block_size)},
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        max_prefill_beside_decode=8192 if prefills else 256,
    )
    connection = WorkerConnection("", None, pb.AttachResponse(info=info, report=REPORT))
    streams = 0 if prefills else rng.randrange(20, 100)
    connection.worker.account.others = WorkerLoad(
        streams, 2000 * streams, 200 * streams, 100 * streams, rng.uniform(0, 300), 0.005, 0.3
    )
    return connection
