"""Who the workers are, a connection to each that answers, and the calls to the controller."""

import asyncio
import contextlib
import logging
import random
import re
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc

from splitserve.core.tasks import restart_on_error
from splitserve.router.placement.placer import Placer
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.description import describe
from splitserve.router.workers.fate import Fate
from splitserve.router.workers.upkeep import Upkeep
from splitserve.router.workers.wake_queue import WakeQueue
from splitserve.rpc.channels import Channels
from splitserve.v1.controller_pb2 import Member, ObserveRequest, Scaling, WatchRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub
from splitserve.v1.decode_pb2 import AttachResponse
from splitserve.v1.decode_pb2_grpc import DecodeStub

logger = logging.getLogger(__name__)
_RECONNECT_S, _LONGEST_RECONNECT_S = 0.25, 4.0
_RETRIES_PER_S = 64  # to all absent workers together, since each try takes a new channel
_CONNECT_GAP_S = 0.002  # between the first calls to new members, so that none times out in a crowd
# gRPC has one code for a closed port and for a broken network, and quotes the system's error.
_NETWORK_ERRORS = re.compile("unreachable|no route|timed out|timeout", re.IGNORECASE)
_FEED_S = 1


class WorkerRegistry:
    def __init__(
        self,
        tokenizer_digest: str,
        channels: Channels,
        timeout_s: float,
        awaits_all: bool = True,
        canaries_serve: bool = False,
    ) -> None:
        self.channels = channels
        self.connections: dict[str, WorkerConnection] = {}  # by address
        self.canaries: list[WorkerConnection] = []
        self.version = 0  # it changes with anything that decides which workers a request may have
        self.vocab_size = 0  # this and the next outlive the workers that they came from
        self.max_model_len = 0
        self.closed = False
        self.scaling: Scaling | None = None  # as a controller last told it
        self.unserved_since_s: float | None = None  # while it has no connection to a stable worker
        self._tokenizer_digest = tokenizer_digest
        self.timeout_s = timeout_s
        self._members: Sequence[Member] = []
        self._addresses: set[str] = set()  # of those
        self._upkeep = Upkeep(self.connections, timeout_s, self._note_state)
        self._wake_queue = WakeQueue()
        self._upkeep_task: asyncio.Task[None] | None = None
        self._connect_tasks: dict[str, asyncio.Task[None]] = {}
        self._unusable: dict[str, str] = {}  # the state of each address that answers in vain
        # Of the last worker at each address, for as long as a connection or a request holds it.
        self._fates = weakref.WeakValueDictionary[str, Fate]()
        self._was_complete = not awaits_all
        self._canaries_serve = canaries_serve
        self._had_stable = False
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        """First true once every worker is warm; after that, while any can serve and is heard."""
        return self._was_complete and bool(self.usable)

    @property
    def usable(self) -> list[WorkerConnection]:
        return [x for x in self.connections.values() if self._serves(x) and not x.is_silent]

    @property
    def takes_work(self) -> bool:
        return any(map(self._serves, self.connections.values()))

    @property
    def stable_takes_work(self) -> bool:
        return any(each.takes_work and not each.is_canary for each in self.connections.values())

    @property
    def is_settled(self) -> bool:
        """Every member takes work in its desired role, and no other worker is left."""
        return len(self.connections) == len(self._members) and all(
            (connection := self.connections.get(member.address))
            and connection.takes_work
            and member.role in ("", connection.info.role)
            for member in self._members
        )

    def set_members(self, members: Sequence[Member]) -> None:
        self._members = members
        addresses = dict.fromkeys(member.address for member in members if member.address)
        self._addresses = set(addresses)
        self._upkeep.fit_fleet(len(members))
        if not self.closed:
            self._upkeep_task = self._upkeep_task or asyncio.create_task(self._upkeep.run())
            new = [address for address in addresses if address not in self._connect_tasks]
            for place, address in enumerate(new):
                connecting = self._stay_connected(address, place * _CONNECT_GAP_S)
                self._connect_tasks[address] = asyncio.create_task(connecting)
        self._note_change()

    @restart_on_error
    async def follow(self, controller_address: str) -> None:
        """Without its controller, the membership stays as it was."""
        while True:
            with self._contact(controller_address):
                async with self.channels.channel(controller_address) as channel:
                    async for response in ControllerStub(channel).Watch(
                        WatchRequest(), metadata=self.channels.metadata
                    ):
                        self.scaling = response.scaling
                        self.set_members(response.members)
            await asyncio.sleep(_RECONNECT_S)

    async def next_change(self) -> None:
        await self._changed.wait()

    async def close(self) -> None:
        """Open requests end with an error."""
        self.closed = True
        self._note_change()
        tasks = [*self._connect_tasks.values(), *filter(None, [self._upkeep_task])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def status(self) -> list[dict[str, Any]]:
        workers = [
            describe(each.info.id, each.info.role, each) for each in self.connections.values()
        ]
        connected = {worker["id"] for worker in workers}
        for member in self._members:
            if member.address not in self.connections and member.id not in connected:
                state = "unreachable" if member.address else "starting"
                state = self._unusable.get(member.address, state)
                workers.append(describe(member.id, member.role, None) | {"state": state})
        outdated = {member.id for member in self._members if member.outdated}
        workers = [worker | {"outdated": worker["id"] in outdated} for worker in workers]
        return sorted(workers, key=lambda worker: worker["id"])

    def _serves(self, connection: WorkerConnection) -> bool:
        return connection.takes_work and (self._canaries_serve or not connection.is_canary)

    @restart_on_error
    async def _stay_connected(self, address: str, delay_s: float) -> None:
        """A worker that leaves the membership stays connected, so that its streams can end."""
        await asyncio.sleep(delay_s)
        while address in self._addresses:
            with self._contact(address):
                async with self.channels.channel(address) as channel:
                    await self._attach(
                        address, DecodeStub(channel).Attach(metadata=self.channels.metadata)
                    )
            absent = len(self._connect_tasks) - len(self.connections)
            pause_s = min(absent / _RETRIES_PER_S, _LONGEST_RECONNECT_S) * random.uniform(0.5, 1.5)
            await asyncio.sleep(max(pause_s, _RECONNECT_S))
        # The controller lists it no longer, and it has no connection.
        self._update_fate(address, Fate.note_gone)
        del self._connect_tasks[address]
        self._unusable.pop(address, None)

    def _update_fate(self, address: str, update: Callable[[Fate], None]) -> None:
        """Requests may be waiting to hear what became of the last worker there."""
        if fate := self._fates.get(address):
            before = fate.state
            update(fate)
            if fate.state != before:
                self._note_change()

    @contextlib.contextmanager
    def _contact(self, address: str) -> Iterator[None]:
        try:
            yield
        except (grpc.aio.AioRpcError, TimeoutError) as error:
            code = None if isinstance(error, TimeoutError) else error.code()
            if code == grpc.StatusCode.UNAUTHENTICATED:
                self._note_mismatch(address, "its cluster_secret is not this router's")
            else:
                self._unusable.pop(address, None)
            fate = self._fates.get(address)
            if _is_refusal(error) and fate and fate.state == "missing":
                self._upkeep.note_refusal()
            is_refused = _is_refusal(error) and bool(self._upkeep.recently_heard())
            self._update_fate(address, Fate.note_refusal if is_refused else Fate.note_silence)

    def _note_mismatch(self, address: str, problem: str) -> None:
        if self._unusable.get(address) != "mismatched":
            logger.error("%s is not used: %s", address, problem)
        self._unusable[address] = "mismatched"

    async def _attach(self, address: str, call: Any) -> None:
        async with asyncio.timeout(self.timeout_s):
            first = await call.read()
        if not isinstance(first, AttachResponse):
            return
        is_stalled = first.report.state == "stalled"
        self._update_fate(address, lambda fate: fate.note_answer(first.info.boot_id, is_stalled))
        if first.info.fingerprint["tokenizer"] != self._tokenizer_digest:
            return self._note_mismatch(address, "its tokenizer is not this router's")
        if first.report.state:
            self._unusable[address] = first.report.state
            return
        self._unusable.pop(address, None)
        connection = WorkerConnection(address, call, first, self._upkeep.terms, self._wake_queue)
        self._warn_of_mismatch(connection)
        self.connections[address], self._fates[address] = connection, connection.fate
        try:
            self._note_change()
            await connection.run(self._note_change)
        finally:
            if connection.report.state:
                self._unusable[address] = connection.report.state
            if connection.report.state != "draining" and not self.closed:
                logger.warning("lost %s", connection.info.id)
            del self.connections[address]
            self._note_change()

    def _note_state(self) -> None:
        self.version += 1

    def _note_change(self) -> None:
        self._note_state()
        self.canaries = [each for each in self.connections.values() if each.is_canary]
        workers = [each.info for each in self.connections.values() if not each.is_canary]
        self.unserved_since_s = None if workers else self.unserved_since_s or time.monotonic()
        self._had_stable |= bool(workers)
        if self._canaries_serve and not self._had_stable:  # nothing else can give the limits
            workers = [each.info for each in self.connections.values()]
        if workers:
            # The least, so that any worker that generates can take or resume any request.
            generators = [info for info in workers if info.role != "prefill"] or workers
            self.max_model_len = min(info.max_model_len for info in generators)
            self.vocab_size = min(info.vocab_size for info in workers)
        if self._members and all(member.address in self.connections for member in self._members):
            self._was_complete = True
        self._changed.set()
        self._changed = asyncio.Event()

    def _warn_of_mismatch(self, connection: WorkerConnection) -> None:
        peers = (
            other for other in self.connections.values() if other.is_canary == connection.is_canary
        )
        if other := next(
            (peer for peer in peers if peer.worker.kv_key != connection.worker.kv_key), None
        ):
            ours, theirs = connection.info.fingerprint, other.info.fingerprint
            names = ", ".join(sorted({name for name, _ in set(ours.items()) ^ set(theirs.items())}))
            logger.warning(
                "%s and %s cannot share blocks: they differ in %s",
                connection.info.id,
                other.info.id,
                names,
            )


def _is_refusal(error: grpc.aio.AioRpcError | TimeoutError) -> bool:
    if isinstance(error, TimeoutError) or error.code() != grpc.StatusCode.UNAVAILABLE:
        return False
    return not _NETWORK_ERRORS.search(error.details() or "")


@restart_on_error
async def feed_traffic(controller_address: str, registry: WorkerRegistry, placer: Placer) -> None:
    """Tells the controller's autoscaler what this router has been asked for.

    What could not be told is dropped: told later, it would pass for a burst.
    """
    told = placer.split_traffic
    while True:
        # A new channel after each failure, so that no back-off outlasts the controller's absence.
        async with registry.channels.channel(controller_address) as channel:
            observe = ControllerStub(channel).Observe
            with contextlib.suppress(grpc.aio.AioRpcError):
                while True:
                    await asyncio.sleep(_FEED_S)
                    news, told = placer.split_traffic.minus(told), placer.split_traffic
                    if registry.scaling and registry.scaling.mode != "off":
                        request = ObserveRequest(**news._asdict())
                        await observe(request, metadata=registry.channels.metadata, timeout=_FEED_S)
