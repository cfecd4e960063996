"""A setup as values for the chart. Its `engine` part holds settings, by their own names."""

import yaml

from splitserve.config import Config
from splitserve.tools.planner.goodput import Setup

_PLANNED_FOR = {
    *("model", "revision", "model_impl", "dtype", "ttft_slo_ms", "tpot_slo_ms"),
    *("max_num_seqs", "max_num_batched_tokens", "handoff", "handoff_min_tokens", "routing_policy"),
    *("block_size", "kv_blocks", "max_model_len", "gpu_memory_utilization"),
    *("quantization", "kv_cache_dtype", "tensor_parallel_size"),
    *("prefill_tensor_parallel_size", "decode_tensor_parallel_size"),
}


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        """Helm takes more for numbers and booleans than PyYAML does: 1234e56, 0899, y."""
        is_unclear = tag.endswith(":str") and (len(value) == 1 or not value[:1].isalpha())
        return super().represent_scalar(tag, value, '"' if is_unclear else style)


def helm_values(config: Config, setup: Setup, remark: str) -> str:
    config = config.model_copy(update=setup.settings)
    settings = config.model_dump(include=_PLANNED_FOR, exclude_defaults=True)
    values: dict[str, object] = {
        role: {"replicas": getattr(setup, role)} for role in ("prefill", "decode", "colocated")
    }
    values["engine"] = {"model": config.model} | settings
    return f"# {' '.join(remark.split())}\n{yaml.dump(values, Dumper=_Dumper, sort_keys=False)}"
