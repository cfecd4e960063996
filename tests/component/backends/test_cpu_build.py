"""Compiling the CPU kernels: for another CPU, from a read-only install, and only once."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

import splitserve
from splitserve.backends.cpu.host import FEATURES
from support.waiting import until

pytestmark = pytest.mark.skipif("+avx2" not in FEATURES, reason="runs AVX2 code")

KERNELS = "splitserve/backends/cpu"
COMPILED, LOADED = "[cache] data saved", "[cache] data loaded"  # as NUMBA_DEBUG_CACHE says them
DESCRIBE_BUILD = """
from splitserve.backends.cpu.replay import replay
from splitserve.worker.kernel_cache import is_cold

print(replay.__qualname__, is_cold())
"""
START_WORKER = """
import sys
from splitserve.config import Config
from splitserve.worker.slot import WorkerSlot
from splitserve.worker.loading import load_engine

config = Config(model=sys.argv[1], device="cpu", kv_blocks=64, max_num_batched_tokens=48)
slot = WorkerSlot(id="w", role="decode", ranks=int(sys.argv[2]), neighbours=64)
load_engine(config, slot, print).end_ranks()
"""


def install(root):
    shutil.copytree(
        Path(splitserve.__file__).parent,
        root / "splitserve",
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    (root / KERNELS / "__pycache__").touch()  # as a file, it stops even root from writing there
    return root


def environment_of(root):
    environment = {name: value for name, value in os.environ.items() if "NUMBA" not in name}
    environment |= {"PYTHONPATH": str(root), "XDG_CACHE_HOME": str(root / "cache")}
    environment |= {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    return environment | {"OMP_NUM_THREADS": "1", "NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1"}


def run_python(root, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], env=environment_of(root), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.strip()


def is_compiling(root):
    for path in root.glob("cache/**/*.lock"):
        try:
            with filelock.FileLock(path, timeout=0):
                pass
        except filelock.Timeout:
            return True
    return False


@pytest.fixture(scope="module")
def cold_start(tmp_path_factory, tiny):
    """Two workers, one of two ranks, wait for `up`'s compiler, which is then killed."""
    root = install(tmp_path_factory.mktemp("install"))
    logs = [root / f"{ranks}-ranks.log" for ranks in (1, 2)]

    def start(*arguments, **options):
        command = [sys.executable, *arguments]
        process = subprocess.Popen(command, env=environment_of(root), **options)
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    with contextlib.ExitStack() as stack:
        compiler = start("-m", "splitserve.worker.kernel_cache", "cpu")
        asyncio.run(until(lambda: is_compiling(root) or compiler.poll() is not None, 240))
        compiler.send_signal(signal.SIGSTOP)
        workers = [
            start("-c", START_WORKER, tiny, str(ranks), stdout=stack.enter_context(log.open("w")))
            for ranks, log in enumerate(logs, 1)
        ]
        asyncio.run(until(lambda: all("to compile" in log.read_text() for log in logs), 240))
        compiler.kill()
        assert [worker.wait() for worker in workers] == [0, 0]
    return root, "".join(log.read_text() for log in logs)


@pytest.fixture(scope="module")
def compiled(cold_start):
    return cold_start[0]


def test_of_all_the_ranks_that_start_together_one_compiles(cold_start):
    _, output = cold_start
    assert (output.count(COMPILED), output.count(LOADED)) == (1, 2)


def test_a_later_worker_compiles_nothing(compiled, tiny):
    output = run_python(compiled, "-c", START_WORKER, tiny, "1")
    assert LOADED in output and COMPILED not in output and "to compile" not in output


def test_the_kernels_are_right_on_avx2(compiled):
    files = [Path(__file__).with_name(f"test_cpu_{name}.py") for name in ("kernels", "sampler")]
    cases = "odd-sizes or block_size or draws"
    run_python(compiled, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", cases, *files)


def test_an_edit_to_any_file_gives_another_build_and_no_cache_folder_is_needed(tmp_path):
    root = install(tmp_path)
    (root / "cache").touch()
    before, is_cold = run_python(root, "-c", DESCRIBE_BUILD).split()
    assert is_cold == "False"  # or ranks would compile one after another
    with (root / KERNELS / "tile.py").open("a") as file:
        file.write("\n")
    after, _ = run_python(root, "-c", DESCRIBE_BUILD).split()
    assert after != before
