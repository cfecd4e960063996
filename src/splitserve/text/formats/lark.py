"""Spells a layout's text in Lark, where a marker that has a token must be named by its id."""

import json
import re
from collections.abc import Mapping
from string import Template

from splitserve.text.formats.layout import ID_CHARS

TEXT = "/(?s:.*)/"
_FIELDS = {"$id": f"/[A-Za-z0-9]{{{ID_CHARS}}}/", "$index": "/[0-9]{1,5}/"}


class Speller:
    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        self._atoms = _FIELDS | {text: f"<[{token_id}]>" for text, token_id in marker_ids.items()}
        longest_first = sorted(self._atoms, key=len, reverse=True)
        self._atom = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def spell(self, layout: str, **fields: str) -> str:
        """A sequence. What fills a placeholder is always plain text."""
        pieces = filter(None, self._atom.split(layout))
        return " ".join(
            self._atoms.get(piece) or literal(Template(piece).substitute(fields))
            for piece in pieces
        )

    def split(self, layout: str) -> tuple[str, str]:
        """The plain text that it starts with, and the rest from its first token on."""
        start = self._atom.split(layout)[0]
        return start, layout[len(start) :]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")  # Lark takes no bare DEL


def either(options: list[str]) -> str:
    return f"({' | '.join(options)})" if any(options) else ""
