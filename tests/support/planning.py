import math

from typer.testing import CliRunner

from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.cli import app
from splitserve.config import Config
from splitserve.loadtest.load.synthetic import parse_mix
from splitserve.loadtest.load.workload import Load, Workload
from splitserve.tools.planner.roofline import estimate

A100 = estimate("a100", LLAMA_8B, Config())
SIZES = "--prefill-tensor-parallel-size", 1, "--decode-tensor-parallel-size", 2
SLOS = "--ttft-slo-ms", 3000, "--tpot-slo-ms", 16
LLAMA = {"model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096, "dtype": "bfloat16"}
LLAMA |= {"intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA |= {"num_key_value_heads": 8, "max_position_embeddings": 8192}
# transformers' defaults have these models' sizes.
DEEPSEEK_V3 = {"model_type": "deepseek_v3", "dtype": "bfloat16", "max_position_embeddings": 2**17}
QWEN3_NEXT = {"model_type": "qwen3_next", "dtype": "bfloat16"}
GPT_OSS_20B = {"model_type": "gpt_oss", "dtype": "bfloat16", "num_hidden_layers": 24}
GPT_OSS_20B |= {"num_local_experts": 32}


def plan(*flags):
    result = CliRunner().invoke(app, ["plan", *map(str, flags)], catch_exceptions=False)
    return result.exit_code, " ".join(result.stdout.split()), result.stderr


def workload(mix, rate=None, seconds=math.inf):
    return Workload(Load(mix=parse_mix(mix), rate_per_s=rate, duration_s=seconds))
