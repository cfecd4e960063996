"""Finds the first stop string in a text that is still growing."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, stops: Sequence[str], keeps_stop: bool) -> None:
        self.found = False
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._held = ""

    def push(self, piece: str, may_stop: bool = True, is_last: bool = False) -> str:
        """The text that is now certain. An end that may grow into a stop string is held back."""
        text, self._held = self._held + piece, ""
        spans = [(at, at + len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]
        if spans and may_stop:
            self.found = True
            start, end = min(spans)
            return text[: end if self._keeps_stop else start]
        if is_last:
            return text
        certain = min((start_of_partial(text, stop) for stop in self._stops), default=len(text))
        self._held = text[certain:]
        return text[:certain]


def start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that could grow into `stop` begins."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
