"""The options with which a request asks that its prefix be kept."""

import pytest

from splitserve.client.messages import generate_request
from splitserve.core.errors import InvalidRequestError
from splitserve.core.requests.sampling import CacheControl, parse
from splitserve.router.api.grpc.messages import read_generate


@pytest.mark.parametrize(
    ("ttl", "keep_s"), [(None, 300), ("0s", 0), ("90s", 90), ("1h", 3600), ("999999m", 86_400)]
)
def test_a_ttl_is_any_duration_and_counts_for_a_day_at_most(ttl, keep_s):
    assert parse(CacheControl, {"ttl": ttl}).keep_s == keep_s


@pytest.mark.parametrize("ttl", ["5", "1d", "-5m", "1.5h", "5m\n", "1234567s", 300])
def test_a_ttl_that_is_no_duration_is_refused(ttl):
    with pytest.raises(InvalidRequestError, match="ttl"):
        parse(CacheControl, {"ttl": ttl})


def test_the_client_s_cache_options_reach_the_router():
    asked = {"prompt_cache_key": "session-7", "prompt_cache_retention": "24h"}
    _, options, _ = read_generate(generate_request("Hello", asked).SerializeToString())
    assert options.model_dump(include=set(asked)) == asked
