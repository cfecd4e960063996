"""Hands prompts off between two real workers on one card, over gRPC and with no router."""

import asyncio
import contextlib
import random
import statistics
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path
from typing import NamedTuple

import grpc
import tokenizers
import torch
import transformers

from benchmarks.gpu.results import Measured, Result
from splitserve.core.check import Check
from splitserve.core.errors import WorkerError
from splitserve.models.spec import load_spec
from splitserve.v1.decode_pb2 import AttachRequest, Job, JobStart
from splitserve.v1.decode_pb2_grpc import DecodeStub
from splitserve.v1.prefill_pb2 import Peer, Source

# A token's KV is as large as Llama-3.1-8B's. The weights are far smaller, so that both start soon.
SHAPE = {"num_hidden_layers": 32, "num_attention_heads": 8, "head_dim": 128}
_VOCAB_SIZE, _WIDTH = 256, 256
_PROMPTS, _OUTPUT_TOKENS = 5, 16
_READY = "ready on "


class _Answer(NamedTuple):
    start: JobStart
    token_ids: list[int]


async def handoff_results(
    device: str, prompt_tokens: int = 2048, shape: dict[str, int] = SHAPE
) -> list[Result]:
    """The prefill worker then answers each prompt from the same blocks, so tokens must be equal."""
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        _write_checkpoint(folder, shape)
        flags = ["--model", str(folder), "--device", device, "--transport", "grpc"]
        flags += ["--max-model-len", str(2 * prompt_tokens), "--kv-blocks", str(prompt_tokens // 4)]
        flags += ["--gpu-memory-utilization", "0.4"]
        processes = [
            await stack.enter_async_context(_worker("--role", role, *flags))
            for role in ("prefill", "decode")
        ]
        prefill, decode = [await _address(process) for process in processes]
        source = Source(peer=await _identify(prefill))
        pairs = []
        for _ in range(_PROMPTS):
            prompt = random.choices(range(_VOCAB_SIZE), k=prompt_tokens + 1)
            pairs.append((await _ask(decode, prompt, source), await _ask(prefill, prompt, None)))
        moved_bytes = prompt_tokens * load_spec(folder).kv_token_bytes(2)
    name = f"hand-off of {prompt_tokens:,} tokens over gRPC"
    for handed, own in pairs:
        if handed.start.transferred_tokens != prompt_tokens:
            problem = f"{handed.start.transferred_tokens:,} tokens moved: {handed.start.fill_error}"
            return [Check(name, "fail", problem)]
        if handed.token_ids != own.token_ids:
            return [Check(name, "fail", f"gave {handed.token_ids}, not {own.token_ids}")]
    transfer_ms = statistics.median(handed.start.transfer_ms for handed, _ in pairs)
    return [Check(name, "ok", ""), Measured(name, moved_bytes / transfer_ms / 1e6, "GB/s")]


def _write_checkpoint(folder: Path, shape: dict[str, int]) -> None:
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=_VOCAB_SIZE,
        hidden_size=_WIDTH,
        intermediate_size=_WIDTH,
        max_position_embeddings=4096,
        initializer_range=0.1,  # so that the tokens depend on the whole prompt
        **shape,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({char: i for i, char in enumerate(alphabet)}, [])
    tokenizer.save(str(folder / "tokenizer.json"))


@contextlib.asynccontextmanager
async def _worker(*flags: str) -> AsyncIterator[asyncio.subprocess.Process]:
    command = [sys.executable, "-m", "splitserve", "worker", "--host", "127.0.0.1", *flags]
    process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def _address(process: asyncio.subprocess.Process) -> str:
    assert process.stdout
    async for line in process.stdout:
        if address := line.decode().partition(_READY)[2].strip():
            return address
    raise WorkerError(f"a worker ended with status {await process.wait()} before it was ready")


async def _identify(address: str) -> Peer:
    async with grpc.aio.insecure_channel(address) as channel:
        async for response in DecodeStub(channel).Attach():
            return Peer(id=response.info.id, boot_id=response.info.boot_id, address=address)
    raise WorkerError(f"the worker at {address} hung up")


async def _ask(address: str, prompt: list[int], source: Source | None) -> _Answer:
    job = Job(
        token_ids=prompt,
        prompt_tokens=len(prompt),
        max_tokens=_OUTPUT_TOKENS,
        top_p=1,
        source=source,
    )
    starts: list[JobStart] = []
    token_ids: list[int] = []
    async with grpc.aio.insecure_channel(address) as channel:
        call = DecodeStub(channel).Attach()
        await call.write(AttachRequest(jobs=[job]))
        async for response in call:
            if reasons := [*response.refused.values(), *response.failed.values()]:
                raise WorkerError(reasons[0])
            starts += response.starts
            token_ids += response.token_ids
            if len(token_ids) == _OUTPUT_TOKENS:
                return _Answer(starts[0], token_ids)
    raise WorkerError(f"the worker at {address} hung up")
