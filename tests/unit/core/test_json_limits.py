import json
from unittest import mock

import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.requests.json_limits import check_depth, load_json
from support.mutations import NOT_JSON, paths

TEXTS = st.text('\\"[{é', max_size=6)
VALUES = st.recursive(
    TEXTS | st.integers(0, 9),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=8,
)


@given(st.lists(VALUES, max_size=3))
def test_parts_are_counted_exactly_whatever_the_strings_hold(value):
    text = json.dumps(value).encode()
    parts = sum(
        (not isinstance(part, int)) + (len(part) if isinstance(part, dict) else 0)
        for _, part in paths(value)
    )
    with mock.patch("splitserve.core.requests.json_limits.MAX_PARTS", parts):
        assert load_json(text) == value
    with (
        mock.patch("splitserve.core.requests.json_limits.MAX_PARTS", parts - 1),
        pytest.raises(ValueError, match="over the limit"),
    ):
        load_json(text)


def test_depth_is_checked_without_recursion():
    value = []
    for _ in range(10_000):
        value = [1, {"a": value}]
    with pytest.raises(ValueError, match="64 levels"):
        check_depth(value)


@pytest.mark.parametrize(
    "value",
    [
        *NOT_JSON,
        b'{"a": [1, -0, 2.5e3, 18446744073709551615, 18446744073709551616, null], "a": true}',
        b'["\\ud83d", "\\ud83d\\ude00", -9223372036854775809, 1e-400, {}]',
        b"9" * 5000,
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_text_of_many_values_reads_as_a_short_one_does(value):
    def read(others):
        try:
            return repr(load_json(b"[" + b"0," * others + value + b"]")[-1])
        except orjson.JSONDecodeError:
            return "not JSON"

    assert read(250_000) == read(0)
