"""Who the workers are, and a link to each that answers."""

import asyncio
import contextlib
import logging
import re
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import grpc

from splitserve.core.tasks import restart_on_error
from splitserve.router.workers.connection import WorkerConnection
from splitserve.router.workers.fate import Fate
from splitserve.rpc.channels import Channels
from splitserve.v1.controller_pb2 import Member, Scaling, WatchRequest
from splitserve.v1.controller_pb2_grpc import ControllerStub
from splitserve.v1.decode_pb2 import AttachResponse
from splitserve.v1.decode_pb2_grpc import DecodeStub

logger = logging.getLogger(__name__)
_RECONNECT_S = 0.25
_QUIET_SHARE = 1 / 3  # of the liveness timeout: a worker that is silent so long is probably lost
# gRPC has one code for a closed port and for a broken network, and quotes the system's error.
_NETWORK_ERRORS = re.compile("unreachable|no route|timed out|timeout", re.IGNORECASE)


class WorkerRegistry:
    def __init__(
        self,
        tokenizer_digest: str,
        wire: Channels,
        timeout_s: float,
        awaits_all: bool = True,
        canaries_serve: bool = False,
    ) -> None:
        self.wire = wire
        self.links: dict[str, WorkerConnection] = {}  # by address
        self.vocab_size = 0  # this and the next outlive the workers that they came from
        self.max_model_len = 0
        self.closed = False
        self.scaling: Scaling | None = None  # as a controller last told it
        self.unserved_since_s: float | None = None  # while it has no link to a stable worker
        self._tokenizer_digest = tokenizer_digest
        self.timeout_s = timeout_s
        self._members: Sequence[Member] = []
        self._keepers: dict[str, asyncio.Task[None]] = {}
        self._unusable: dict[str, str] = {}  # the state of each address that answers in vain
        # Of the last worker at each address, for as long as a link or a request holds it.
        self._fates = weakref.WeakValueDictionary[str, Fate]()
        self._was_complete = not awaits_all
        self._canaries_serve = canaries_serve
        self._had_stable = False
        self._changed = asyncio.Event()

    @property
    def ready(self) -> bool:
        """First true once every worker is warm; after that, while any can serve and is heard."""
        links = self.links.values()
        return self._was_complete and any(self._serves(x) and not x.is_silent for x in links)

    @property
    def takes_work(self) -> bool:
        return any(map(self._serves, self.links.values()))

    @property
    def heard_since_s(self) -> float:
        """A worker that was last heard before then is probably lost."""
        return time.monotonic() - _QUIET_SHARE * self.timeout_s

    @property
    def stable_takes_work(self) -> bool:
        return any(link.takes_work and not link.is_canary for link in self.links.values())

    @property
    def is_settled(self) -> bool:
        """Every member takes work in its desired role, and no other worker is left."""
        return len(self.links) == len(self._members) and all(
            (link := self.links.get(member.address))
            and link.takes_work
            and member.role in ("", link.info.role)
            for member in self._members
        )

    def set_members(self, members: Sequence[Member]) -> None:
        self._members = members
        for member in members:
            if member.address and member.address not in self._keepers and not self.closed:
                self._keepers[member.address] = asyncio.create_task(self._keep(member.address))
        self._note_change()

    @restart_on_error
    async def follow(self, controller_address: str) -> None:
        """Without its controller, the fleet stays as it was."""
        while True:
            with self._contact(controller_address):
                async with self.wire.channel(controller_address) as channel:
                    async for response in ControllerStub(channel).Watch(
                        WatchRequest(), metadata=self.wire.metadata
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
        keepers = list(self._keepers.values())
        for keeper in keepers:
            keeper.cancel()
        await asyncio.gather(*keepers, return_exceptions=True)

    def status(self) -> list[dict[str, Any]]:
        workers = [_describe(link.info.id, link.info.role, link) for link in self.links.values()]
        linked = {worker["id"] for worker in workers}
        for member in self._members:
            if member.address not in self.links and member.id not in linked:
                state = "unreachable" if member.address else "starting"
                state = self._unusable.get(member.address, state)
                workers.append(_describe(member.id, member.role, None) | {"state": state})
        outdated = {member.id for member in self._members if member.outdated}
        workers = [worker | {"outdated": worker["id"] in outdated} for worker in workers]
        return sorted(workers, key=lambda worker: worker["id"])

    def _serves(self, link: WorkerConnection) -> bool:
        return link.takes_work and (self._canaries_serve or not link.is_canary)

    def _hears_others(self, address: str) -> bool:
        since_s = self.heard_since_s
        return any(link.heard_s > since_s for at, link in self.links.items() if at != address)

    @restart_on_error
    async def _keep(self, address: str) -> None:
        """A live link is never cut for leaving the membership: its streams go on to their end."""
        while any(member.address == address for member in self._members):
            with self._contact(address):
                async with self.wire.channel(address) as channel:
                    await self._attach(
                        address, DecodeStub(channel).Attach(metadata=self.wire.metadata)
                    )
            await asyncio.sleep(_RECONNECT_S)
        with self._judging(address) as fate:
            fate.note_gone()  # the controller lists it no longer, and it has no link
        del self._keepers[address]
        self._unusable.pop(address, None)

    @contextlib.contextmanager
    def _judging(self, address: str) -> Iterator[Fate]:
        """Requests may be waiting to hear what became of the last worker there."""
        fate = self._fates.get(address) or Fate("", "")
        before = fate.state
        yield fate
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
            with self._judging(address) as fate:
                if _is_refusal(error) and self._hears_others(address):
                    fate.note_refusal()
                else:
                    fate.note_silence()

    def _note_mismatch(self, address: str, problem: str) -> None:
        if self._unusable.get(address) != "mismatched":
            logger.error("%s is not used: %s", address, problem)
        self._unusable[address] = "mismatched"

    async def _attach(self, address: str, call: Any) -> None:
        async with asyncio.timeout(self.timeout_s):
            first = await call.read()
        if not isinstance(first, AttachResponse):
            return
        with self._judging(address) as fate:
            fate.note_answer(first.info.boot_id, first.report.state == "stalled")
        if first.info.fingerprint["tokenizer"] != self._tokenizer_digest:
            return self._note_mismatch(address, "its tokenizer is not this router's")
        if first.report.state:
            self._unusable[address] = first.report.state
            return
        self._unusable.pop(address, None)
        link = WorkerConnection(address, call, first)
        self._warn_of_mismatch(link)
        self.links[address], self._fates[address] = link, link.fate
        try:
            self._note_change()
            await link.run(self.timeout_s, self._note_change, lambda: self._hears_others(address))
        finally:
            if link.report.state:
                self._unusable[address] = link.report.state
            if link.report.state != "draining" and not self.closed:
                logger.warning("lost %s", link.info.id)
            del self.links[address]
            self._note_change()

    def _note_change(self) -> None:
        workers = [link.info for link in self.links.values() if not link.is_canary]
        self.unserved_since_s = None if workers else self.unserved_since_s or time.monotonic()
        self._had_stable |= bool(workers)
        if self._canaries_serve and not self._had_stable:  # nothing else can give the limits
            workers = [link.info for link in self.links.values()]
        if workers:
            # The least, so that any worker that generates can take or resume any request.
            generators = [info for info in workers if info.role != "prefill"] or workers
            self.max_model_len = min(info.max_model_len for info in generators)
            self.vocab_size = min(info.vocab_size for info in workers)
        if self._members and all(member.address in self.links for member in self._members):
            self._was_complete = True
        self._changed.set()
        self._changed = asyncio.Event()

    def _warn_of_mismatch(self, link: WorkerConnection) -> None:
        peers = (other for other in self.links.values() if other.is_canary == link.is_canary)
        if other := next((peer for peer in peers if peer.worker.kin != link.worker.kin), None):
            ours, theirs = link.info.fingerprint, other.info.fingerprint
            names = ", ".join(sorted({name for name, _ in set(ours.items()) ^ set(theirs.items())}))
            logger.warning(
                "%s and %s cannot share blocks: they differ in %s",
                link.info.id,
                other.info.id,
                names,
            )


def _is_refusal(error: grpc.aio.AioRpcError | TimeoutError) -> bool:
    if isinstance(error, TimeoutError) or error.code() != grpc.StatusCode.UNAVAILABLE:
        return False
    return not _NETWORK_ERRORS.search(error.details() or "")


def _describe(worker_id: str, role: str, link: WorkerConnection | None) -> dict[str, Any]:
    report = link.report if link else AttachResponse().report
    return {
        "id": worker_id,
        "role": role or None,
        "state": "unreachable" if link and link.is_silent else report.state or "ready",
        "pid": link.info.pid if link else None,
        "rank_pids": list(link.info.rank_pids) if link else [],
        "config_version": link.info.config_version if link else None,
        "canary": link.info.canary if link else None,
        "transport": report.transport or None,
        "running": report.running,
        "waiting": report.waiting,
        "blocks": {
            name: getattr(report.blocks, name) for name in ("total", "free", "cached", "in_use")
        },
    }
