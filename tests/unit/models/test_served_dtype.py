import pytest

from splitserve.backends.checks.synthetic import small_spec
from splitserve.models.description import served_dtype


@pytest.mark.parametrize(
    ("stored", "asked", "device", "served"),
    [
        ("float32", "auto", "cuda", "bfloat16"),
        ("float32", "float32", "cuda", "float32"),
        ("float32", "auto", "cpu", "float32"),
        ("float16", "auto", "cuda", "float16"),
    ],
)
def test_a_gpu_computes_in_float32_only_when_asked_to(stored, asked, device, served):
    assert served_dtype(small_spec(dtype=stored), asked, device) == served
