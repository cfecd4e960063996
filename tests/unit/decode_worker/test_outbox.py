import asyncio
import time

import pytest

from splitserve.decode_worker import outbox as module
from splitserve.decode_worker.outbox import Outbox
from splitserve.v1 import decode_pb2 as pb


@pytest.fixture
async def sending(monkeypatch):
    monkeypatch.setattr(module, "_MAX_HOLD_S", 3600)
    outbox, sent = Outbox(lambda _: None), asyncio.Queue()
    outbox.accept(pb.Terms(hold_ms=3_600_000))
    outbox._released_s = time.monotonic()
    task = asyncio.create_task(outbox.send(sent.put))
    yield outbox, sent
    task.cancel()


async def test_a_job_that_ends_takes_its_own_tokens_along_and_no_others(sending):
    outbox, sent = sending
    for job_id, token_id in [(1, 10), (2, 20), (1, 11), (2, 21)]:
        outbox.add_token(job_id, token_id)
    outbox.hurry(2)
    assert await sent.get() == pb.AttachResponse(job_ids=[2], run_lengths=[2], token_ids=[20, 21])
    assert outbox.is_holding


async def test_a_token_that_comes_after_a_step_longer_than_the_hold_goes_at_once(sending):
    outbox, sent = sending
    outbox._released_s -= 3601
    outbox.add_token(1, 10)
    assert await sent.get() == pb.AttachResponse(job_ids=[1], token_ids=[10])
