"""Keeps a client's text from becoming control tokens, which only a chat template may write.

Before the template runs, `escape` puts a mark into each string that could spell a control token.
A prompt with a mark goes to a twin of the tokenizer, which finds the control tokens first and takes
the marks out afterwards. So the client's text is tokenised whole, in its place, as plain text.
Other strings and prompts are not touched.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

from splitserve.text.formats.known import MARKERS

# Printable ASCII without letters, so that no filter of a template (tojson, trim, lower) alters it.
MARK = "~^"
_WINDOW_CHARS = 16_384  # one call into `re` or a normaliser holds the GIL
_WORD_CHARS = 64  # keys, roles and ids come again and again
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_DELETED = re.compile(r"""replace\(\s*(['"])([^'"\\]+)\1\s*,\s*(?:''|"")""")
Encode = Callable[[Any, list[str]], list[list[int]]]  # runs a backend on texts


class ControlTokens:
    def __init__(self, backend: Any, template_source: str) -> None:
        added = dict(sorted(backend.get_added_tokens_decoder().items()))
        self._ids = {i for i, token in added.items() if _is_control(token, template_source)}
        control = [added[i] for i in self._ids]
        texts = {token.content for token in control}
        self._backend = backend
        self._twin = _twin_of(backend, added.values(), texts)
        late = [token.content for token in control if token.normalized]  # found after normalising
        self._twin_differs = bool(late) or len(control) < len(added)
        self._normalizer = backend.normalizer if late else None
        if self._normalizer:
            texts |= {self._normalizer.normalize_str(text).lstrip("\u2581") for text in late}
        words = {text for text in texts if text[0].isalnum()}  # too many strings end in a letter
        patterns = [_whole_or_cut(texts - words), *map(re.escape, words)]
        self._token = re.compile("|".join(filter(None, patterns)) or "(?!)")
        self._first_chars = {text.lstrip()[0] for text in texts} - {MARK[0]}
        self._endings, self._middles = _completions(texts, template_source)
        # What the template deletes from a text could have stood inside a token.
        self._suspect_parts = {MARK, *(found[2] for found in _DELETED.finditer(template_source))}
        self._escape_word = functools.lru_cache(8192)(self._escape_text)

    def escape(self, value: Any) -> Any:
        """A copy of a JSON value, in which no string or key can become a control token."""
        if isinstance(value, str):
            is_word = len(value) <= _WORD_CHARS
            return self._escape_word(value) if is_word else self._escape_text(value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value

    def encode_escaped(self, texts: list[str], encode: Encode) -> list[list[int]]:
        """The ids of texts in which a client's parts are escaped."""
        encoded = encode(self._backend, [text.replace(MARK, "") for text in texts])
        marked = [index for index, text in enumerate(texts) if MARK in text]
        twins = encode(self._twin, [texts[index] for index in marked])
        for index, ids in zip(marked, twins, strict=True):
            # A mark also splits added tokens that are plain words. If none was needed, none counts.
            if not self._twin_differs or self._controls(encoded[index]) != self._controls(ids):
                encoded[index] = ids
        return encoded

    def _escape_text(self, text: str) -> str:
        return self._mark(text) if self._is_suspect(text) else text

    def _controls(self, ids: list[int]) -> list[int]:
        return [token for token in ids if token in self._ids]

    def _is_suspect(self, text: str) -> bool:
        """Whether the text spells a control token, alone or with what may stand beside it."""
        bare = text.strip()
        if bare.startswith(self._endings) or bare in self._middles:
            return True
        for window in _windows(bare):
            if self._token.search(window):
                return True
            if self._normalizer and self._token.search(self._normalizer.normalize_str(window)):
                return True
        return any(part in bare for part in self._suspect_parts)

    def _mark(self, text: str) -> str:
        """Puts a mark after the first character, and after each that can start a control token."""
        second = len(text) - len(text.lstrip()) + 1
        marked = [text[:second], MARK]
        for window in _windows(text[second:]):
            for char in (MARK[0], *self._first_chars):  # a text's own marks must survive
                window = window.replace(char, char + MARK)
            marked.append(window)
        return "".join(marked)


def _is_control(token: AddedToken, template_source: str) -> bool:
    """Not every control token is flagged special. Added words, spacing and HTML tags are none."""
    text: str = token.content
    if len(text.strip()) < 2:
        return False
    if token.special or text in MARKERS or _BARRED.fullmatch(text):
        return True
    is_tag = not (text[0].isalnum() or text[0].isspace()) and any(map(str.isalpha, text))
    return is_tag and text in template_source


def _twin_of(backend: Any, added: Iterable[AddedToken], control: Collection[str]) -> Any:
    twin = Tokenizer(backend.model)  # shared, not copied
    twin.add_tokens(  # in the order of their ids, which they so get again
        [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and token.content not in control,
                special=token.special,
            )
            for token in added
        ]
    )
    steps = [backend.normalizer] if backend.normalizer else []
    twin.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *steps])
    steps = [backend.pre_tokenizer] if backend.pre_tokenizer else []
    # A SentencePiece model has control tokens among its own pieces, and may reach them from text.
    if pieces := [text for text in control if _is_piece(backend.model, text)]:
        starts = "|".join(f"{re.escape(text[0])}(?={re.escape(text[1:])})" for text in pieces)
        steps.append(pre_tokenizers.Split(Regex(starts), "isolated"))
    twin.pre_tokenizer = pre_tokenizers.Sequence(steps)
    twin.post_processor = backend.post_processor
    return twin


def _is_piece(model: Any, text: str) -> bool:
    token_id = model.token_to_id(text)
    return token_id is not None and [token.id for token in model.tokenize(text)] == [token_id]


def _whole_or_cut(texts: Iterable[str]) -> str:
    """A pattern for any of the texts, or for a start of one that another string could complete.

    It branches like a trie: `re` would try each of a thousand alternatives at every bracket.
    """
    rests = defaultdict[str, set[str]](set)
    for text in texts:
        rests[text[0]].add(text[1:])
    return "|".join(
        re.escape(char) + ("" if "" in rest else rf"(?:{_whole_or_cut(rest)}|\Z)")
        for char, rest in sorted(rests.items())
    )


def _completions(texts: Iterable[str], source: str) -> tuple[tuple[str, ...], set[str]]:
    """What would finish or fill a token that the template begins, as in `'<' + key + '>'`."""
    endings, middles = set(), set()
    pieces = set(re.split(r"""['"]|\{\{|\}\}""", source))
    starts = {piece[-length:] for piece in pieces for length in range(1, 5)}
    ends = {piece[:length] for piece in pieces for length in range(1, 5)}
    for text in texts:
        for start in range(1, len(text)):
            if text[:start] in starts:
                endings.add(text[start:])
                middles |= {text[start:i] for i in range(start + 1, len(text)) if text[i:] in ends}
    return tuple(endings), middles - pieces  # the template's own words are keys that it looks up


def _windows(text: str) -> Iterator[str]:
    return (text[at : at + _WINDOW_CHARS] for at in range(0, len(text), _WINDOW_CHARS))
