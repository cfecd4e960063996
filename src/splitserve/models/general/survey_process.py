"""Surveys a model in a child process, for a command that keeps torch out of its own."""

import contextlib
import functools
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from splitserve.core.errors import StartupError
from splitserve.models.general.spec import GeneralSpec
from splitserve.models.quantisation import Quantisation


def survey_apart(stored: Mapping[str, Any], quantisation: Quantisation | None) -> GeneralSpec:
    return _ask_child(pickle.dumps((stored, quantisation)))


@functools.cache
def _ask_child(question: bytes) -> GeneralSpec:
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=question, capture_output=True, check=False)
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"cannot describe the model: {cause or f'status {done.returncode}'}")
    answer: GeneralSpec | StartupError = pickle.loads(done.stdout)
    if isinstance(answer, StartupError):
        raise answer
    return answer


def _answer() -> GeneralSpec | StartupError:
    from splitserve.models.general.survey import survey

    try:
        return survey(*pickle.load(sys.stdin.buffer))
    except StartupError as error:
        return error


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):  # transformers prints some of its warnings
        result = _answer()
    pickle.dump(result, sys.stdout.buffer)
