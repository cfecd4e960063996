"""How long the planner takes over an hour's trace on 64 workers."""

import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.table import figure
from splitserve.backends.checks.synthetic import LLAMA_8B
from splitserve.core.errors import SplitserveError

_CONFIG_JSON = {
    "model_type": "llama",
    "vocab_size": LLAMA_8B.vocab_size,
    "hidden_size": LLAMA_8B.hidden_size,
    "intermediate_size": LLAMA_8B.intermediate_size,
    "num_hidden_layers": LLAMA_8B.layers,
    "num_attention_heads": LLAMA_8B.heads,
    "num_key_value_heads": LLAMA_8B.kv_heads,
    "max_position_embeddings": LLAMA_8B.max_positions,
    "dtype": "bfloat16",
}


async def plan_speed_rows(trace: Path) -> list[list[str]]:
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(_CONFIG_JSON))  # noqa: ASYNC240
        flags = ["--model", model, "--hardware", "h100", "--trace", str(trace), "--jitter", "3"]
        flags += "--ttft-slo-ms", "3000", "--tpot-slo-ms", "30"
        one_s = await _plan_s(*flags, "--prefill", "24", "--decode", "40")
        search_s = await _plan_s(*flags, "--workers", "64")
    return [
        figure("one split of 64 workers, the whole trace", one_s, " s", 0),
        figure("a pruned search of 64 workers", search_s, " s", 0),
    ]


async def _plan_s(*flags: str) -> float:
    began_s, command = time.monotonic(), (sys.executable, "-m", "splitserve", "plan", *flags)
    if await (await asyncio.create_subprocess_exec(*command, stdout=sys.stderr)).wait():
        raise SplitserveError("splitserve plan failed")
    return time.monotonic() - began_s
