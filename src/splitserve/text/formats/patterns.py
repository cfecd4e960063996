"""Finds a layout at the start of a text that is still growing."""

import re
from collections.abc import Sequence

from splitserve.text.formats.layout import MARKER

_PIECE = re.compile(rf"\$[a-z]+|{MARKER.pattern}|\w+|\S")  # any spacing may stand between two
# A field never ends in a space, or the spacing after it would be read again for each length.
_FIELDS = {
    "$name": r'[^\s"\\<>\[\]{}][^\n"\\<>\[\]{}]{0,127}?(?<!\s)',
    "$key": r'[^\s"<>][^\n"<>]{0,255}?(?<!\s)',
    "$id": r"\w{0,64}",
    "$index": r"\d{1,9}",
}
_BARE_KEY = r"[\w.$-]{1,256}"  # with no marker before it, much else would look like a key


class LayoutPattern:
    """`followers` are layouts too. One of them must come next, and is not part of the match."""

    def __init__(self, layout: str, followers: Sequence[str] = ("",)) -> None:
        ahead = "|".join(_whole(follower, captures=False) for follower in followers)
        spacing = r"\s*+" if any(followers) else ""
        self._whole = re.compile(f"{_whole(layout, captures=True)}{spacing}(?={ahead})")
        ahead = "|".join(map(_start, followers))
        self._start = re.compile(f"{_start(layout)}(?:{ahead})")

    def match(self, text: str, at: int = 0) -> re.Match[str] | None:
        return self._whole.match(text, at)

    def may_match(self, text: str, at: int = 0) -> bool:
        """Whether more text could make it match."""
        return bool(self._start.fullmatch(text, at))


def key_pattern(start: str) -> str:
    """The keys that can be read from an argument that starts with this layout."""
    return _BARE_KEY if start.startswith("$key") else _FIELDS["$key"]


def _whole(layout: str, captures: bool) -> str:
    def pattern(piece: str) -> str:
        if piece not in _FIELDS:
            return re.escape(piece)
        return f"(?P<{piece[1:]}>{_field(piece, layout)})" if captures else _field(piece, layout)

    return "".join(rf"\s*+{pattern(piece)}" for piece in _PIECE.findall(layout))


def _start(layout: str) -> str:
    """As the whole pattern, but the text may end in place of any character."""

    def pattern(piece: str) -> str:
        parts = [_field(piece, layout)] if piece in _FIELDS else map(re.escape, piece)
        return "".join(rf"(?:{part}|\Z)" for part in parts)

    return "".join(rf"\s*+{pattern(piece)}" for piece in _PIECE.findall(layout))


def _field(piece: str, layout: str) -> str:
    return key_pattern(layout) if piece == "$key" else _FIELDS[piece]
