import multiprocessing
import site
from concurrent.futures import ProcessPoolExecutor

import pytest

from support.interpreter import prepare_interpreter


@pytest.fixture(scope="module")
def interpreted(pytestconfig):
    """Calls a function in a process of its own: Triton reads TRITON_INTERPRET when imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TRITON_INTERPRET", "1")
            process.submit(site.addsitedir, str(pytestconfig.rootpath)).result()
        process.submit(prepare_interpreter).result()
        yield lambda function, *args, **kwargs: process.submit(function, *args, **kwargs).result()
