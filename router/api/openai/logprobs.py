"""Writes logprobs in OpenAI's two forms, and a prompt's in vLLM's."""

import codecs
from typing import Any

from splitserve.core.outputs import Chunk, Logprob
from splitserve.core.requests.sampling import RequestOptions


class LogprobWriter:
    """It is given each of a reply's chunks once, in order."""

    def __init__(self, chat: bool, sampling: RequestOptions, special_ids: frozenset[int]) -> None:
        self._chat = chat
        self._sampling = sampling
        self._skipped_ids = special_ids if sampling.skip_special_tokens else frozenset()
        self._offsets: dict[int, _TextOffsets] = {}

    def of_answer(self, chunk: Chunk) -> dict[str, list[Any]]:
        if self._chat:
            return {
                "content": [
                    _chat_logprob(entry) | {"top_logprobs": [*map(_chat_logprob, entry.top)]}
                    for entry in chunk.logprobs
                ]
            }
        echoed = chunk.prompt_logprobs if self._sampling.echo else []
        entries, count = echoed + chunk.logprobs, self._sampling.top_logprobs
        if chunk.index not in self._offsets:
            self._offsets[chunk.index] = _TextOffsets(chunk.text, self._skipped_ids)
        return {
            "tokens": [entry.token for entry in entries],
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": [
                None
                if entry.logprob is None
                else {each.token: each.logprob for each in (*entry.top[:count], entry)}
                for entry in entries
            ],
            "text_offset": self._offsets[chunk.index].of(echoed, chunk.logprobs),
        }

    def of_prompt(self, chunk: Chunk) -> list[dict[str, Any] | None]:
        return [
            None if entry.logprob is None else self._by_token_id(entry)
            for entry in chunk.prompt_logprobs
        ]

    def _by_token_id(self, entry: Logprob) -> dict[str, Any]:
        """The prompt's own token comes first. Its rank is known only among the likeliest."""
        ranks = {each.token_id: rank for rank, each in enumerate(entry.top, 1)}
        return {
            str(each.token_id): {
                "logprob": each.logprob,
                "rank": ranks.get(each.token_id),
                "decoded_token": each.token,
            }
            for each in (entry, *entry.top[: self._sampling.prompt_logprobs])
        }


class _TextOffsets:
    """Where each token of one answer begins in its text."""

    def __init__(self, first_text: str, skipped_ids: frozenset[int]) -> None:
        self._first_text = first_text  # has the whole prompt, if that is echoed
        self._skipped_ids = skipped_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._chars = 0

    def of(self, echoed: list[Logprob], generated: list[Logprob]) -> list[int]:
        offsets = []
        for index, entry in enumerate(echoed + generated):
            offsets.append(self._chars)
            piece = self._decoder.decode(entry.token_bytes)
            in_prompt = index < len(echoed)
            if not (in_prompt and self._first_text.startswith(piece, self._chars)):
                if entry.token_id in self._skipped_ids:
                    piece = ""
                elif in_prompt and not self._chars:  # SentencePiece puts a space in front
                    piece = piece.removeprefix(" ")
            self._chars += len(piece)
        return offsets


def _chat_logprob(entry: Logprob) -> dict[str, Any]:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}
