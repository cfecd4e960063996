"""The model's tokenizer, with its chat template and what else its files say about requests."""

import re
import sys
from array import array
from functools import partial
from pathlib import Path
from typing import Any

from splitserve.config.chat import ChatSettings
from splitserve.core.block_hash import PackedIds
from splitserve.core.errors import InvalidRequestError, StartupError
from splitserve.core.model_files import read_optional_json
from splitserve.core.requests.sampling import RequestOptions, parse
from splitserve.core.sampling_params import SPECS
from splitserve.text.chat_template import ChatTemplate
from splitserve.text.detokenizer import WholeTexts
from splitserve.text.segments import SegmentCache
from splitserve.text.vocabulary import (
    end_token_ids,
    given_template,
    load_tokenizer,
    tokenizer_digest,
)

# A byte-level vocabulary spells these bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 0x100))
# The settings that generation_config.json may give, each with the name of its request parameter.
_NAMES = {name: name for name, spec in SPECS.items() if spec.from_model}
_NAMES["max_new_tokens"] = "max_tokens"


class TooManyTokensError(ValueError):
    def __init__(self, count: int) -> None:
        super().__init__(f"{count:,} tokens")
        self.count = count


class Tokenizer:
    def __init__(self, folder: Path, settings: ChatSettings | None = None) -> None:
        wrapper = load_tokenizer(folder, given_template(settings) if settings else None)
        self.backend = wrapper.backend_tokenizer
        self.whole_texts = WholeTexts(self.backend)
        self.template = ChatTemplate(wrapper, settings)
        self.digest = tokenizer_digest(folder)
        vocabulary = self.backend.get_vocab()
        self.longest_token_chars = max(map(len, vocabulary))
        self.highest_id = max(vocabulary.values())
        self.eos_ids = end_token_ids(folder, wrapper)
        self.defaults = read_defaults(folder)
        added = self.backend.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in added.items() if token.special)
        self._added = {i: token.content for i, token in added.items()}
        self._segments = SegmentCache(added, self.eos_ids)
        self.markers = self.template.markers
        self._byte_level = "ByteLevel" in repr(self.backend.decoder)
        self._spellings: dict[int, tuple[str, bytes]] = {}

    def encode(self, text: str, add_special_tokens: bool, limit: int = sys.maxsize) -> list[int]:
        """Encodes a plain prompt, in which the text of a control token becomes that token."""
        return _encode(self.backend, [text], add_special_tokens, limit)[0]

    def encode_chat(
        self, text: str, add_special_tokens: bool, limit: int = sys.maxsize, cache_salt: str = ""
    ) -> PackedIds:
        """Encodes what `template.render` wrote, where only the template makes control tokens."""

        def encode_all(texts: list[str], other_tokens: int) -> list[list[int]]:
            encode = partial(
                _encode, with_special=add_special_tokens, limit=limit, other_tokens=other_tokens
            )
            return self.template.control_tokens.encode_escaped(texts, encode)

        if add_special_tokens and text:  # they go round the whole text
            return array("i", encode_all([text], 0)[0])
        return self._segments.encode(text, cache_salt, encode_all)

    def decode(self, token_ids: list[int]) -> str:
        text: str = self.backend.decode_batch([token_ids], skip_special_tokens=False)[0]
        return text

    def spell(self, token_id: int) -> tuple[str, bytes]:
        """One token as text and as bytes. A part of a character is escaped in the text."""
        if token_id not in self._spellings:
            exact = self._bytes(token_id)
            self._spellings[token_id] = exact.decode(errors="backslashreplace"), exact
        return self._spellings[token_id]

    def _bytes(self, token_id: int) -> bytes:
        piece: str = self.backend.id_to_token(token_id) or ""
        if token_id in self._added:
            return piece.encode()
        if self._byte_level:
            return piece.translate(_BYTE_OF).encode("latin-1", errors="replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\u2581", " ").encode()


def _encode(
    backend: Any, texts: list[str], with_special: bool, limit: int, other_tokens: int = 0
) -> list[list[int]]:
    # The batch forms are the ones that release the GIL.
    encodings = backend.encode_batch_fast(texts, add_special_tokens=with_special)
    count = other_tokens + sum(map(len, encodings))
    if count > limit:  # listing the ids holds the GIL, for 20 ms a million
        raise TooManyTokensError(count)
    return [encoding.ids for encoding in encodings]


def read_defaults(folder: Path) -> dict[str, Any]:
    """The sampling that the model's makers recommend."""
    file = folder / "generation_config.json"
    given = read_optional_json(file)
    values = {ours: given[name] for name, ours in _NAMES.items() if given.get(name) is not None}
    if given.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return parse(RequestOptions, values).model_dump(exclude_unset=True)
    except InvalidRequestError as error:
        name = next(name for name, ours in _NAMES.items() if ours == error.field)
        raise StartupError(f"{file}: {name}:{str(error).partition(':')[2]}") from None
