import json

import pytest

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.trace_file import read_trace


def header(started_ms=0, version=1):
    return {"splitserve_trace": version, "block_tokens": 64, "started_ms": started_ms}


def request(arrived_ms=0, block_ids=(1,), **fields):
    line = {"arrived_ms": arrived_ms, "tenant": 0, "outcome": "finished", "block_ids": block_ids}
    return line | {"prompt_tokens": 64 * len(block_ids), "output_tokens": 5, "n": 1} | fields


def unread(arrived_ms, tenant=0):
    return {"arrived_ms": arrived_ms, "tenant": tenant, "outcome": "unread"}


def read(tmp_path, *lines):
    (path := tmp_path / "trace").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return read_trace(path)


def test_routers_are_merged_by_time_and_the_time_between_runs_is_left_out(tmp_path):
    one, other = [header(), request(3000), request(1000)], [header(500), request(1500)]
    next_day = [header(86_400_000), request(86_400_250)]
    assert [r.time_s for r in read(tmp_path, *next_day, *one, *other)] == [0, 0.5, 2, 2.25]


def test_an_unread_request_is_like_its_tenants_latest_with_new_tokens_of_its_own(tmp_path):
    known = [request(1, [1, 2]), request(2, [1, 3, 4]), request(3, [5], tenant=1)]
    early, *_, a, b, stranger = read(
        tmp_path, header(), unread(0, tenant=1), *known, unread(4), unread(5), unread(6, tenant=2)
    )
    assert [r.prompt_tokens for r in (early, a, b, stranger)] == [64, 192, 192, 128]
    assert a.block_ids[0] == b.block_ids[0] == 1 and stranger.tenant == 2
    own = [*early.block_ids, *a.block_ids[1:], *b.block_ids[1:], *stranger.block_ids]
    assert len(set(own) - {1, 2, 3, 4, 5}) == len(own)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([header(), unread(0)], "no request"),
        ([request()], "line 1: no header"),
        ([header(), request(), header(version=2)], "line 3: .* version 2; .* reads 1"),
        ([header(), request(prompt_tokens=65)], "line 2: block_ids .* 2 blocks of 64"),
        ([header(), request(n=0)], "line 2: n: "),
        ([header(), unread(0) | {"outcome": "finished"}], "line 2: prompt_tokens: "),
    ],
)
def test_a_broken_recording_names_the_line_and_the_cause(tmp_path, lines, message):
    with pytest.raises(SplitserveError, match=message):
        read(tmp_path, *lines)
