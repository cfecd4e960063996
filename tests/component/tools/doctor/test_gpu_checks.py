import pytest
import torch

pytest.importorskip("triton")

from splitserve.tools.doctor.gpu_checks import list_checks


def test_the_checks_compute_in_each_dtype_that_a_worker_can_and_in_no_other():
    checks = list_checks(None).values()
    arguments = [value for check in checks for value in (*check.args, *check.keywords.values())]
    dtypes = {value for value in arguments if isinstance(value, torch.dtype)}
    assert dtypes == {torch.float32, torch.float16, torch.bfloat16}
