import pytest

from splitserve.router.workers.pacer import MAX_HOLD_MS, next_hold_ms


@pytest.mark.parametrize(
    ("streams", "busy_share", "held"), [(256, 1.0, True), (256, 0.5, False), (4, 1.0, False)]
)
def test_only_a_busy_router_has_tokens_held_and_then_only_of_many_streams(
    streams, busy_share, held
):
    assert bool(next_hold_ms(0, busy_share, streams)) == held


def test_the_hold_soon_reaches_its_limit_and_ends_with_the_load():
    hold_ms, holds_ms = 0, []
    for busy_share in [1, 1, 1, 0.5, *[0.1] * 6]:
        holds_ms.append(hold_ms := next_hold_ms(hold_ms, busy_share, 256))
    assert holds_ms[1:4] == [MAX_HOLD_MS] * 3 and holds_ms[-2:] == [0, 0]
