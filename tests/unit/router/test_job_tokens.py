from array import array

from hypothesis import example, given
from hypothesis import strategies as st

from splitserve.router.streams.job_tokens import add_token_ids
from splitserve.v1.decode_pb2 import Job


@given(st.lists(st.integers(0, 2**28 - 1), min_size=1))
@example([0, 127, 128, 16_383, 16_384, 2**21 - 1, 2**21])
@example(list(range(600_000)))
def test_a_job_is_the_same_as_one_that_protobuf_fills(ids):
    job = Job(max_tokens=3)
    add_token_ids(job, array("i", ids))
    assert job.SerializeToString() == Job(max_tokens=3, token_ids=ids).SerializeToString()
