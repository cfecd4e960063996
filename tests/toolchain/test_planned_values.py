"""The values that `splitserve plan` writes, given to the chart."""

import json

import pytest
import yaml

from splitserve.config import Config
from support.kube_server import needs, rendered
from support.planning import LLAMA, SIZES, SLOS, plan

pytestmark = needs("helm")


@pytest.fixture
def model(tmp_path):
    """A config, with no weights and no tokenizer."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return tmp_path


def test_a_budget_of_gpus_is_costed_by_the_gpu_and_its_values_suit_the_chart(model):
    values, precision = model / "values.yaml", ("--quantization", "int8", "--kv-cache-dtype", "fp8")
    flags = "--gpus", 4, "--workload", "4000/50", "--requests", 100, *SLOS, *SIZES, *precision
    flags += "--max-num-seqs", 64, "--max-num-batched-tokens", 4096
    status, said, _ = plan("--model", model, "--hardware", "a100", *flags, "--values", values)
    assert status == 0 and "4 GPUs, simulated" in said and "GPU-hours" in said
    for setup in ("4 colocated", "2 colocated of 2 ranks", "2 prefill + 1 decode of 2 ranks"):
        goodput, hours = said.split(f"{setup} 4,096 64 ")[1].split()[:2]
        assert float(hours) == pytest.approx(4e6 / 3600 / float(goodput) / 4050, rel=0.03)
    written = yaml.safe_load(values.read_text())
    assert rendered(written)
    counts = {role: written[role]["replicas"] for role in ("prefill", "decode", "colocated")}
    config = Config(**written["engine"], **counts)
    assert (config.quantization, config.kv_cache_dtype) == ("int8", "fp8")
    assert sum(count * config.ranks(role) for role, count in counts.items()) == 4
