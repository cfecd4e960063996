"""Has a model ask itself questions and answer them, and records its hidden states meanwhile."""

import dataclasses
import random
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from splitserve.engine.engine import Engine
from splitserve.engine.kv_cache import KVCache
from splitserve.engine.runner import RunnerOptions
from splitserve.engine.scheduler import Scheduler
from splitserve.engine.sequence import GenerationParams, Sequence, Token
from splitserve.engine.step import SchedulerLimits, SchedulerOutput
from splitserve.models.spec import ModelSpec
from splitserve.text.vocabulary import load_tokenizer
from splitserve.worker.devices import load_runner

_QUESTION_TOKENS, _ANSWER_TOKENS, _CONTEXT_TOKENS = 64, 192, 512
_STREAMS, BLOCK_SIZE = 48, 16
_TEMPERATURES = (0.0, 0.0, 0.7, 1.0)
_UNCACHED_SHARE = 0.05  # of the chats, whose system prompt is computed and so has hidden states
# Left alone, a small model asks about few subjects.
_OPENINGS = (
    *("", "", "What", "What is", "What are", "Why", "How", "How do I", "How can I", "Explain"),
    *("Write a", "Write a short", "Tell me about", "Give me", "Describe", "Can you", "I", "List"),
    *("Who", "Should I", "Suggest", "Create a", "Compare", "Help me"),
)


@dataclasses.dataclass
class Chat:
    tokens: list[int]
    answer_start: int  # 0 until the question has been asked
    hidden_states: Tensor  # [tokens, kept layers * hidden]; zeros where the prefix cache hit


def write_chats(
    folder: Path, spec: ModelSpec, kept_layers: tuple[int, ...], threads: int, seed: int
) -> Iterator[Chat]:
    """It goes on for as long as it is read."""
    engine = _engine(folder, spec, kept_layers, threads)
    tokenizer, chance = load_tokenizer(folder), random.Random(seed)
    message = [{"role": "user", "content": "\0"}]
    template = tokenizer.apply_chat_template(message, tokenize=False, add_generation_prompt=True)
    before, after = template.split("\0")
    chats: dict[Sequence, Chat] = {}
    steps: list[SchedulerOutput] = []

    def start(chat: Chat, text: str, max_tokens: int, temperature: float, salt: str) -> None:
        chat.tokens += tokenizer.encode(text, add_special_tokens=False)
        stops = frozenset([tokenizer.eos_token_id])
        params = GenerationParams(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=0.95,
            seed=chance.getrandbits(63),
            stop_token_ids=stops,
        )
        sequence = Sequence(chat.tokens, len(chat.tokens), params, cache_salt=salt)
        chats[sequence] = chat
        engine.scheduler.add(sequence)

    try:
        while True:
            while len(chats) < _STREAMS:
                width = len(kept_layers) * spec.hidden_size
                chat = Chat([], 0, torch.zeros(_CONTEXT_TOKENS, width, dtype=torch.bfloat16))
                salt = str(chance.random()) if chance.random() < _UNCACHED_SHARE else ""
                start(chat, before + chance.choice(_OPENINGS), _QUESTION_TOKENS, 1.0, salt)
            engine.step(lambda: steps.append(engine.scheduler.cache.in_flight[-1]))
            rows, row = engine.runner.hidden_states(), 0
            for sequence, first, end, _ in steps.pop().chunks:
                chats[sequence].hidden_states[first:end] = rows[row : row + end - first]
                row += end - first
            for event in engine.scheduler.take_events():
                if not isinstance(event, Token) or not event.finish_reason:
                    continue
                chat = chats.pop(event.sequence)
                if chat.answer_start:
                    chat.hidden_states = chat.hidden_states[: len(chat.tokens) - 1].clone()
                    yield chat
                    continue
                if event.finish_reason == "stop":
                    chat.tokens.pop()  # the template writes it again
                temperature = chance.choice(_TEMPERATURES)
                start(chat, after, _ANSWER_TOKENS, temperature, event.sequence.cache_salt)
                chat.answer_start = len(chat.tokens)
    finally:
        engine.close()


def _engine(folder: Path, spec: ModelSpec, kept_layers: tuple[int, ...], threads: int) -> Engine:
    limits = SchedulerLimits(
        max_num_seqs=_STREAMS, max_num_batched_tokens=256, max_prefill_beside_decode=128
    )
    options = RunnerOptions(
        dtype=torch.bfloat16,
        block_size=BLOCK_SIZE,
        max_model_len=_CONTEXT_TOKENS,
        max_num_seqs=limits.max_num_seqs,
        max_num_batched_tokens=limits.max_num_batched_tokens,
        threads=threads,
        kept_layers=kept_layers,
    )
    runner, _ = load_runner(folder, spec, options, "cpu")
    blocks = _STREAMS * _CONTEXT_TOKENS // BLOCK_SIZE
    runner.allocate_pool(blocks)
    return Engine(runner, Scheduler(KVCache(blocks, spec.cache_layout(BLOCK_SIZE, 2)), limits))
