import pytest

from splitserve.core.stall_watchdog import TICK_S
from splitserve.router.workers.silence import Silence
from splitserve.router.workers.terms import report_interval_s


def silent_for(seconds, report_s, is_needed, hears_others=True):
    silence = Silence()
    ticks = 1 + round(seconds / TICK_S)
    return silence, sum(silence.tick(1, report_s, is_needed, hears_others) for _ in range(ticks))


def test_a_needed_worker_is_judged_as_soon_however_seldom_it_reports():
    (often, asked_often), (seldom, asked_seldom) = (silent_for(3, s, True) for s in (TICK_S, 4))
    assert often.blamed_s == seldom.blamed_s == 3
    assert (asked_often, asked_seldom) == (0, 1)


def test_an_idle_worker_owes_nothing_until_its_report_is_due():
    assert silent_for(4, 4, False)[0].owed_s == 0
    silence, asked = silent_for(7, 4, False)
    assert (silence.owed_s, asked) == (3, 1)
    silence.tick(2, 4, False, True)
    assert silence.owed_s == silence.blamed_s == 0


def test_a_tenth_is_blamed_while_no_other_worker_is_heard():
    silence, _ = silent_for(10, TICK_S, True, hears_others=False)
    assert (silence.owed_s, silence.blamed_s) == (10, pytest.approx(1))


@pytest.mark.parametrize(("workers", "report_s"), [(0, 0.25), (64, 0.25), (65, 0.5), (1000, 4)])
def test_reports_come_less_often_in_a_larger_fleet(workers, report_s):
    assert report_interval_s(workers) == report_s
