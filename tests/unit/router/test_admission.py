"""Quotas, the queue's limit and refusals for lateness, on a made-up clock."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.tenancy import Tenancy
from splitserve.router.admission.quotas import BURST_S, Queue, Quota, RefusalError, RequestContext


def admit(quota, queue, now_s=0, answers=1):
    context = RequestContext(quota, queue, None)
    try:
        context.claim(answers, answers, now_s)
    except RefusalError:
        return None
    return context


def test_a_tenant_gets_its_rate_and_one_burst_and_the_hint_says_when_to_return():
    quota, queue, spent = Quota(Tenancy(), 10, tokens_per_s=100), Queue(10), 0
    for tick in range(10_000):
        if context := admit(quota, queue, now_s=1000 + tick / 100):
            quota.spent_tokens, spent = quota.spent_tokens + 70, spent + 70
            context.close()
    assert spent == pytest.approx(100 * (100 + BURST_S), abs=70)

    quota.spent_tokens += 3000
    with pytest.raises(RefusalError, match="100 tokens a second") as refusal:
        RequestContext(quota, queue, None).claim(1, 1, 1100)
    assert not admit(quota, queue, 1099.9 + refusal.value.retry_after_s)
    assert admit(quota, queue, 1100.1 + refusal.value.retry_after_s)


def test_each_answer_counts_as_a_request_until_it_is_closed():
    quota, queue = Quota(Tenancy(), max_requests=4), Queue(100)
    single, several = admit(quota, queue), admit(quota, queue)
    several.claim(8, 8, 0)
    several.leave_queue()
    with pytest.raises(RefusalError, match="4 open requests"):
        single.claim(2, 2, 0)
    several.close()
    several.close()
    assert [bool(admit(quota, queue)) for _ in range(4)] == [True, True, True, False]


def test_a_flood_that_fills_the_queue_leaves_others_their_share():
    queue, (flood, quiet) = Queue(8), (Quota(Tenancy(name), 100) for name in "ab")
    contexts = [admit(flood, queue) for _ in range(20)]
    assert sum(map(bool, contexts)) == 8
    assert sum(bool(admit(quiet, queue)) for _ in range(20)) == 4
    for context in contexts[:5]:
        context.leave_queue()
    assert admit(flood, queue) and not admit(flood, queue)


def test_large_requests_take_no_more_than_the_queue():
    queue, (flood, other, quiet) = Queue(8), (Quota(Tenancy(name), 10**6) for name in "abc")
    assert admit(flood, queue, answers=1000) and not admit(flood, queue)
    assert not admit(other, queue, answers=1000)
    assert sum(bool(admit(quiet, queue)) for _ in range(20)) == 4


@given(st.lists(st.integers(0, 40), min_size=50, max_size=300))
def test_the_queue_never_holds_more_than_twice_its_limit(tenants):
    queue, quotas = Queue(8), [Quota(Tenancy(str(i)), 100) for i in range(41)]
    contexts = [context for i in tenants if (context := admit(quotas[i], queue))]
    assert 8 <= len(contexts) <= 16
    for context in contexts:
        context.close()
    assert queue.places.total() == sum(quota.open_answers for quota in quotas) == 0
