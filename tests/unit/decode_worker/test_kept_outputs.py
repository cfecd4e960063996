"""What a worker keeps of a stream for its next router."""

import pytest

from splitserve.decode_worker import outputs
from splitserve.decode_worker.outputs import KeptOutputs, TakenOverError
from splitserve.v1.decode_pb2 import Job, Keep
from splitserve.v1.score_pb2 import Score
from support.waiting import until

SCORE = Score(logprob=-1, top_ids=range(20), top_logprobs=[-1] * 20)


def job(*known, key=b"a", attempt=0, **fields):
    keep = Keep(key=key, attempt=attempt)
    return Job(token_ids=[9, *known], prompt_tokens=1, keep=keep, **fields)


def scored(kept, key, tokens):
    output = kept.open(job(key=key, num_top_logprobs=20), "router")
    for token in range(tokens):
        kept.add_score(output, SCORE)
        output.token_ids.append(token)
    return output


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        (job(), [1, 2, 3]),
        (job(1, 2), [1, 2, 3]),
        (job(1, 5), [1, 5]),
        (job(1, 2, 3, 4), [1, 2, 3, 4]),
        (job(choice=1), []),
        (job(key=b"b"), []),
        (job(score_prompt=True), []),
    ],
)
def test_a_job_gets_a_kept_output_only_if_that_continues_its_own(later, expected):
    kept = KeptOutputs()
    kept.open(job(1), "first").token_ids.extend([2, 3])
    assert kept.open(later, "second").token_ids.tolist() == expected


def test_an_output_whose_first_scores_are_elsewhere_is_not_kept():
    assert KeptOutputs().open(job(1, num_top_logprobs=0), "router") is None


def test_a_router_that_lost_a_stream_cannot_take_it_back():
    kept, ended = KeptOutputs(), []
    first = kept.open(job(1), "first")
    first.on_takeover = lambda: ended.append("first")
    kept.open(job(attempt=7), "second").token_ids.append(2)
    with pytest.raises(TakenOverError):
        kept.open(job(1, 8), "first")
    assert ended == ["first"] and not first.is_kept
    assert kept.open(job(attempt=8), "third").token_ids.tolist() == [1, 2]


async def test_a_resume_whose_router_has_gone_holds_up_no_router_with_a_slower_clock():
    kept = KeptOutputs()
    kept.open(job(1, attempt=900), "ahead")
    kept.close_all("ahead")
    assert kept.open(job(attempt=5), "behind").token_ids.tolist() == [1]


async def test_a_stream_is_forgotten_only_after_its_own_router_lets_go(monkeypatch):
    monkeypatch.setattr(outputs, "KEEP_S", 0)
    kept = KeptOutputs()
    for key in (b"a", b"b", b"c"):
        kept.open(job(1, key=key), "first")
    kept.close(b"a", 0, "first")
    kept.open(job(attempt=1), "second")
    kept.close(b"a", 0, "first")
    kept.close(b"a", 0, "second")
    kept.close_all("first")
    await until(lambda: len(kept) == 1)
    assert kept.open(job(attempt=1), "second").token_ids.tolist() == [1]
    kept.close_all("second")
    await until(lambda: not len(kept))


async def test_scores_are_bounded_and_closed_streams_give_way_first(monkeypatch):
    monkeypatch.setattr(outputs, "_MAX_SCORE_BYTES", 10 * SCORE.ByteSize())
    kept = KeptOutputs()
    closed, running = scored(kept, b"a", 4), scored(kept, b"b", 4)
    kept.close(b"a", 0, "router")
    fits, too_long = scored(kept, b"c", 4), scored(kept, b"d", 4)
    assert [each.is_kept for each in (closed, running, fits, too_long)] == [
        False,
        True,
        True,
        False,
    ]
    assert scored(kept, b"e", 2).is_kept
