import pytest

from splitserve.router.admission.shape import classify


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
