import itertools

import pytest

from splitserve.client import Chunk, Client, InvalidRequestError, Usage
from splitserve.client.resume import Failure, Resumption
from splitserve.v1.inference_pb2 import GenerateRequest

VERDICT = {"x-request-id": "gen-1"}
LOST = Failure("UNAVAILABLE", "Stream removed (Socket closed)", {})
RESET_BY_A_PROXY = Failure("INTERNAL", "Received RST_STREAM with error code 2", {})
ABSENT = Failure("UNAVAILABLE", "failed to connect to all addresses; last error: Socket closed", {})
STOPPING = Failure("UNAVAILABLE", "shutting down", VERDICT | {"x-try-another-router": "true"})
OVER_QUOTA = Failure("RESOURCE_EXHAUSTED", "", VERDICT | {"grpc-retry-pushback-ms": "2500"})
FINAL = [
    Failure("UNAVAILABLE", "the request was given up", VERDICT),
    Failure("INTERNAL", "its logits were NaN", VERDICT),
    Failure("INVALID_ARGUMENT", "the resume token is stale", VERDICT),
    Failure("RESOURCE_EXHAUSTED", "Received message larger than max", {}),
    Failure("DEADLINE_EXCEEDED", "", {}),
]


def new(routers=1, patience_s=60, deadline_s=None, token=None):
    return Resumption(routers, patience_s, deadline_s, token)


def begun(token="t", **options):
    resumption = new(**options)
    resumption.note_chunk(Chunk(text="a", token_ids=[1], resume_token=token))
    return resumption


def pauses(resumption, failure, now_s=0):
    """Until it gives up, if each call fails in a millisecond."""
    taken = []
    while (pause_s := resumption.pause_s(failure, now_s)) is not None:
        taken.append(pause_s)
        now_s += pause_s + 1e-3
    return taken


@pytest.mark.parametrize("failure", [LOST, RESET_BY_A_PROXY, ABSENT, STOPPING])
def test_a_stream_tries_each_router_at_once_and_then_backs_off_until_its_patience_ends(failure):
    taken = pauses(begun(routers=3), failure)
    assert taken[:2] == [0, 0] and max(taken) == 1 and 58 < sum(taken) < 60
    assert all(a <= b for a, b in itertools.pairwise(taken))


def test_a_resume_passes_over_a_router_that_does_not_know_its_token():
    field = GenerateRequest.RESUME_TOKEN_FIELD_NUMBER
    unknown = Failure("INVALID_ARGUMENT", f"field {field} of the request is not supported", VERDICT)
    assert begun(routers=2).pause_s(unknown, 0) == 0
    assert new(routers=2).pause_s(unknown, 0) is None


def test_progress_renews_the_patience_and_the_token():
    resumption = begun()
    assert resumption.pause_s(LOST, 0) == 0
    resumption.note_chunk(Chunk(text="b", token_ids=[2], resume_token="u"))
    assert sum(pauses(resumption, LOST, 1000)) > 58 and resumption.token == "u"
    assert not resumption.is_complete
    usage = Usage(prompt_tokens=1, completion_tokens=2, cached_tokens=0)
    resumption.note_chunk(Chunk(text="", token_ids=[], usage=usage))
    assert resumption.is_complete


def test_a_new_request_is_never_kept_waiting_for_a_cluster_that_has_not_had_it():
    assert pauses(new(), ABSENT) == [0] and pauses(new(3), ABSENT) == [0, 0, 0]
    assert pauses(new(), STOPPING) == [] and pauses(new(3), STOPPING) == [0, 0]
    assert pauses(new(3), OVER_QUOTA) == []


def test_a_request_that_was_lost_before_its_first_chunk_waits_for_a_router():
    resumption = new()
    assert resumption.pause_s(LOST, 0) == 0 and not resumption.token
    assert sum(pauses(resumption, ABSENT)) > 58


def test_a_resume_waits_out_a_refusal_unless_that_outlasts_its_patience():
    assert begun().pause_s(OVER_QUOTA, 0) == new(token="saved").pause_s(OVER_QUOTA, 0) == 2.5
    assert begun(patience_s=2).pause_s(OVER_QUOTA, 0) is None


@pytest.mark.parametrize("failure", FINAL)
def test_a_verdict_is_final(failure):
    assert pauses(begun(routers=2), failure) == pauses(new(2), failure) == []


def test_a_stream_with_no_token_or_no_patience_is_not_sent_again():
    assert pauses(begun(token=""), LOST) == pauses(begun(patience_s=0), LOST) == []


def test_one_deadline_covers_every_call_and_pause():
    resumption = begun(deadline_s=10)
    assert resumption.timeout_s(4) == 6 and resumption.timeout_s(11) == 0
    assert resumption.pause_s(OVER_QUOTA, 9) == 1


@pytest.mark.parametrize(
    "bad",
    [{"address": "127.0.0.1:1,"}, {"address": []}, {"keepalive_s": 0}, {"resume_timeout_s": -1}],
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(InvalidRequestError, match=next(iter(bad))):
        Client(**bad)
