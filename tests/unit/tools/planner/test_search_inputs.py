import itertools

import pytest

from splitserve.config import Config
from splitserve.loadtest.load.trace import TraceRequest
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.planner.requests import first_outlines
from splitserve.tools.planner.search import Budget


@pytest.mark.parametrize(("prefill", "decode"), [(1, 1), (2, 4), (4, 1), (2, 3)])
def test_a_budget_has_every_split_that_leaves_no_room_for_another_worker(prefill, decode):
    config = Config(prefill_tensor_parallel_size=prefill, decode_tensor_parallel_size=decode)
    budget, small = Budget(config, 23), Budget(config, 8)
    assert [split[:2] for split in budget.splits] == [
        (p, d)
        for p, d in itertools.product(range(1, 23), repeat=2)
        if 0 <= 23 - p * prefill - d * decode < min(prefill, decode)
    ]
    colocated = {setup.sizes[2]: setup.colocated for setup in budget.colocated}
    assert colocated == {prefill: 23 // prefill, decode: 23 // decode}
    for setup in small.splits + small.colocated:
        assert budget.enlarged(setup, small) in budget.splits + budget.colocated


def test_a_short_trace_is_repeated_in_order_without_sharing_prefixes_across_repeats():
    trace = [TraceRequest(time_s, 512, 5, (7,)) for time_s in (0, 1, 2)]
    outlines = first_outlines(Workload(Load(duration_s=1e9), trace), 7)
    times_s = [outline.send_s for outline in outlines]
    assert times_s == sorted(set(times_s))
    assert len({outline.pieces for outline in outlines}) == 3
