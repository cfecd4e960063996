"""Teaches a head the target's own distribution of the token after next."""

import itertools
import random
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.eagle3.corpus import BLOCK_SIZE, Chat
from benchmarks.eagle3.head import Head
from splitserve.models.spec import ModelSpec
from splitserve.models.tensor_files import TensorFiles

_DRAFT_VOCAB_SIZE = 6144
_CHATS_A_STEP, _HELD_OUT_SHARE = 3, 0.02
_LEARNING_RATE, _WARM_UP, _DECAY = 1.2e-3, 0.02, 0.5  # the last two are parts of the time
_DEEPER_FROM = (0.6, 0.9)  # a second and a third draft cost as much as the first, so they come late
_HANDED_OFF_SHARE = 0.3  # of the chats, whose prompts come without hidden states
_REPORT_S = 120


def target_layers(spec: ModelSpec) -> tuple[int, ...]:
    return 2, spec.layers // 2, spec.layers - 3


class Training:
    """A chat's hidden states are those of `target_layers`, and then those of the last layer."""

    def __init__(self, folder: Path, spec: ModelSpec, chats: list[Chat]) -> None:
        self._spec, self._chance = spec, random.Random(0)
        chats = [chat for chat in chats if len(chat.tokens) - chat.answer_start > 4]
        held_out = max(round(_HELD_OUT_SHARE * len(chats)), 1)
        self._held_out, self._chats = chats[:held_out], chats[held_out:]
        tokens = torch.tensor([token for chat in self._chats for token in chat.tokens])
        counts = tokens.bincount(minlength=spec.vocab_size)
        self._token_ids = counts.topk(min(_DRAFT_VOCAB_SIZE, spec.vocab_size)).indices.sort().values
        files = TensorFiles(folder)
        embedding = files.mapped("model.embed_tokens.weight").float()
        table = embedding if spec.tied_embeddings else files.mapped("lm_head.weight").float()
        self._norm = files.mapped("model.norm.weight").float()
        answers = torch.cat([chat.hidden_states[chat.answer_start :] for chat in chats[:64]])
        scales = answers[:, : -spec.hidden_size].float().square().mean(0).rsqrt()
        torch.manual_seed(0)
        self.head = Head(spec, embedding, table[self._token_ids], self._norm, scales)

    def run(self, minutes: float) -> None:
        optimizer = torch.optim.AdamW(self.head.parameters(), betas=(0.9, 0.95), fused=True)
        orders = (self._chance.sample(self._chats, len(self._chats)) for _ in itertools.count())
        chats, seen = itertools.chain.from_iterable(orders), 0
        began_s = reported_s = time.monotonic()
        while (done := (time.monotonic() - began_s) / 60 / minutes) < 1:
            rate = _LEARNING_RATE * min(done / _WARM_UP, 1, (1 - done) / _DECAY)
            optimizer.param_groups[0]["lr"] = rate
            depths = 1 + sum(done > start for start in _DEEPER_FROM)
            for chat in itertools.islice(chats, _CHATS_A_STEP):
                is_handed_off = self._chance.random() < _HANDED_OFF_SHARE
                teacher = self._teacher(chat).softmax(1)
                losses = [
                    F.cross_entropy(logits, teacher[depth:], reduction="sum")
                    for depth, logits in enumerate(self._logits(chat, depths, is_handed_off))
                ]
                torch.stack(losses).sum().backward()
                seen += 1
            torch.nn.utils.clip_grad_norm_(self.head.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            if time.monotonic() - reported_s > _REPORT_S:
                reported_s = time.monotonic()
                print(f"{seen / len(self._chats):.2f} epochs: {self.agreement()}", flush=True)

    @torch.no_grad()
    def agreement(self, is_handed_off: bool = False) -> str:
        """How often each draft is the target's choice among the head's tokens, on unseen chats."""
        hits: list[list[Tensor]] = [[], [], []]
        for chat in self._held_out:
            best = self._teacher(chat).argmax(1)
            for depth, logits in enumerate(self._logits(chat, len(hits), is_handed_off)):
                hits[depth].append(logits.argmax(1) == best[depth:])
        return ", ".join(f"{torch.cat(each).float().mean():.1%}" for each in hits)

    def save(self, folder: Path) -> None:
        self.head.save(folder, self._token_ids, target_layers(self._spec))

    def _teacher(self, chat: Chat) -> Tensor:
        """The target's logits for the answer's tokens, from the second on."""
        last = chat.hidden_states[chat.answer_start :, -self._spec.hidden_size :].float()
        normed = F.rms_norm(last, self._norm.shape, self._norm, self._spec.norm_eps)
        return F.linear(normed, self.head.table)

    def _logits(self, chat: Chat, depths: int, is_handed_off: bool) -> list[Tensor]:
        hidden_states = chat.hidden_states[:-1, : -self._spec.hidden_size].float()
        first = chat.answer_start - 1
        if is_handed_off:
            hidden_states[: first - first % BLOCK_SIZE] = 0
        next_tokens = torch.tensor(chat.tokens[1:-1])
        return self.head.forward(next_tokens, hidden_states, first, depths)
