"""The router's connection to one boot of one worker."""

import asyncio
import itertools
from typing import Any, Protocol

from splitserve.block_hash import chain_root
from splitserve.router.pacer import Pacer
from splitserve.router.prefix_memory import PrefixMemory
from splitserve.v1 import decode_pb2 as pb
from splitserve.v1.score_pb2 import Score


class Receiver(Protocol):
    changed: asyncio.Event  # set some time after `on_token`

    def on_start(self, start: pb.JobStart) -> None: ...

    def on_score(self, score: Score) -> None: ...

    def on_token(self, token_id: int) -> None: ...

    def on_lost(self, cause: str) -> None: ...

    def on_failed(self, cause: str) -> None: ...


class Link:
    def __init__(self, address: str, call: Any, first: pb.AttachResponse) -> None:
        self.address = address
        self.info = first.info
        self.report = first.report
        self.root = chain_root(first.info.fingerprint)
        self.block_size = int(first.info.fingerprint["block_size"])
        self.memory = PrefixMemory(first.report.blocks.total)
        self.alive = True
        self.placed = 0
        self.charged_tokens = 0  # the work that this router has placed here and not seen done
        self._call = call
        self._receivers: dict[int, Receiver] = {}
        self._job_ids = itertools.count()
        self._outgoing = pb.AttachRequest()
        self._has_commands = asyncio.Event()
        self._pacer = Pacer()

    def submit(self, job: pb.Job, receiver: Receiver) -> int:
        job.id = next(self._job_ids)
        self._receivers[job.id] = receiver
        self._outgoing.jobs.append(job)
        self._has_commands.set()
        return job.id

    def forget(self, job_id: int) -> None:
        self._receivers.pop(job_id, None)

    def cancel(self, job_id: int) -> None:
        self._outgoing.cancelled.append(job_id)
        self._has_commands.set()

    async def run(self, timeout_s: float) -> None:
        """Carry jobs until the worker leaves, fails or falls silent; then they are all lost."""
        sender = asyncio.create_task(self._send())
        try:
            while True:
                async with asyncio.timeout(timeout_s):
                    response = await self._call.read()
                if not isinstance(response, pb.AttachResponse):
                    return
                self._deliver(response)
        finally:
            self.alive = False
            sender.cancel()
            receivers, self._receivers = self._receivers, {}
            for receiver in receivers.values():
                receiver.on_lost("was lost")
            await asyncio.gather(sender, return_exceptions=True)

    async def _send(self) -> None:
        while True:
            await self._has_commands.wait()
            self._has_commands.clear()
            request, self._outgoing = self._outgoing, pb.AttachRequest()
            await self._call.write(request)

    def _deliver(self, response: pb.AttachResponse) -> None:
        receivers, held = self._receivers, self._pacer.held
        if response.HasField("report"):
            self.report = response.report
        for start in response.starts:
            if receiver := receivers.get(start.job_id):
                receiver.on_start(start)
        for scored in response.scores:
            if receiver := receivers.get(scored.job_id):
                receiver.on_score(scored.score)
        for job_id, token_id in zip(response.job_ids, response.token_ids, strict=True):
            if receiver := receivers.get(job_id):
                receiver.on_token(token_id)
                held[receiver.changed] = None
        for job_id, cause in response.refused.items():
            if receiver := receivers.pop(job_id, None):
                receiver.on_lost(f"refused it ({cause})")
        for job_id, cause in response.failed.items():
            if receiver := receivers.pop(job_id, None):
                receiver.on_failed(cause)
        self._pacer.release()
