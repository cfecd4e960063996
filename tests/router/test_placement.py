import pytest

from splitserve.router.placement import Candidate, place
from splitserve.router.prefix_memory import PrefixMemory
from splitserve.router.shape import classify


def worker(name, uncached=1000, backlog=0, placed=0, root=b"a"):
    return Candidate(
        id=name,
        role=name.partition("-")[0],
        root=root,
        uncached_tokens=uncached,
        backlog_tokens=backlog,
        placed=placed,
    )


def chosen(*workers, handoff="auto"):
    placement = place(workers, handoff, 256)
    return placement.decode.id, placement.prefill and placement.prefill.id


@pytest.mark.parametrize(
    ("handoff", "uncached", "prefill"),
    [("auto", 255, None), ("auto", 256, "prefill"), ("always", 1, "prefill"), ("never", 999, None)],
)
def test_the_handoff_follows_the_setting_and_the_uncached_tokens(handoff, uncached, prefill):
    workers = worker("prefill"), worker("decode", uncached)
    assert chosen(*workers, handoff=handoff) == ("decode", prefill)


def test_a_cached_prefix_attracts_until_its_worker_is_busier_than_it_is_worth():
    assert chosen(worker("decode-0"), worker("decode-1", 10, backlog=900))[0] == "decode-1"
    assert chosen(worker("decode-0"), worker("decode-1", 10, backlog=1100))[0] == "decode-0"
    assert chosen(worker("decode"), worker("prefill-0"), worker("prefill-1", 10))[1] == "prefill-1"


def test_a_long_conversation_is_not_recomputed_to_spare_decode_a_short_turn():
    assert chosen(worker("decode", 300), worker("prefill", 7000)) == ("decode", None)
    assert chosen(worker("decode", 300), worker("prefill", 700)) == ("decode", "prefill")


def test_idle_workers_take_turns():
    assert chosen(worker("decode-0", placed=1), worker("decode-1"))[0] == "decode-1"


def test_a_prefill_worker_generates_only_as_a_last_resort():
    assert chosen(worker("prefill", 1), worker("colocated", backlog=9999)) == ("colocated", None)
    assert chosen(worker("prefill"), handoff="always") == ("prefill", None)


def test_only_workers_with_one_fingerprint_are_paired():
    assert chosen(worker("prefill", root=b"b"), worker("decode")) == ("decode", None)


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "replies", "n", "shape"),
    [
        (20, 64, 0, 1, "short"),
        (20, None, 1, 1, "short"),
        (2000, 300, 0, 1, "long_input"),
        (300, 1000, 0, 1, "long_output"),
        (100, 16, 3, 1, "long_conversation"),
        (900, 16, 1, 1, "long_conversation"),
        (2000, 16, 0, 2, "structured_or_parallel"),
    ],
)
def test_shapes(prompt, max_tokens, replies, n, shape):
    facts = {"prompt_tokens": prompt, "max_tokens": max_tokens, "past_replies": replies}
    assert classify(**facts, structured_or_parallel=n > 1, long_input_tokens=256) == shape


def test_memory_is_bounded_by_the_pool_and_forgets_tails_first():
    memory = PrefixMemory(4)
    memory.remember([b"a", b"b", b"c"])
    memory.remember([b"x", b"y"])
    assert memory.longest_prefix([b"a", b"b", b"c"]) == 2
    assert memory.longest_prefix([b"x", b"y", b"z"]) == 2
