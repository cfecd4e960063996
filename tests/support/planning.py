import math

from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.config import Config
from splitserve.loadtest.load.synthetic import parse_mix
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.doctor.synthetic import LLAMA_8B
from splitserve.tools.planner.roofline import estimate

A100 = estimate("a100", LLAMA_8B, Config())


def plan(*flags):
    result = CliRunner().invoke(app, ["plan", *map(str, flags)], catch_exceptions=False)
    return result.exit_code, " ".join(result.stdout.split()), result.stderr


def workload(mix, rate=None, seconds=math.inf):
    return Workload(Load(mix=parse_mix(mix), rate_per_s=rate, duration_s=seconds))
