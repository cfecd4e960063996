"""Takes a custom tool's input out of its function's arguments, while those are still arriving."""

import re

from splitserve.core.requests.json_limits import load_slowly
from splitserve.router.api.responses.tools import CUSTOM_ARGUMENT

_HEAD = re.compile(rf'\s*\{{\s*"{CUSTOM_ARGUMENT}"\s*:\s*"')
# The inside of a JSON string, up to its end or to an escape that may not be whole yet.
_HIGH = r"\\u[dD][89abAB][0-9a-fA-F]{2}"
_WHOLE = re.compile(
    rf'(?:[^"\\]+|{_HIGH}\\u[dD][c-fC-F][0-9a-fA-F]{{2}}|(?!{_HIGH}(?:\\(?:u[^"]{{0,3}})?)?\Z)'
    r'\\(?:[^u]|u(?=[^"]{4}|[^"]{0,3}")))*+'
)
_NEXT_ARGUMENT = re.compile(r'"\s*,\s*"\w*"\s*:')
_MAY_END = re.compile(r'"\s*(?:\}\s*|,\s*(?:"\w*(?:"\s*)?)?)?')
_ESCAPE = re.compile(r'\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])|(\\)')


class CustomInput:
    def __init__(self) -> None:
        self._pending = ""
        self._has_begun = self._has_ended = False

    def push(self, arguments: str) -> str:
        """Returns the new part of the input."""
        if self._has_ended:
            return ""
        self._pending += arguments
        if not self._has_begun:
            if not (head := _HEAD.match(self._pending)):
                return ""
            self._has_begun, self._pending = True, self._pending[head.end() :]
        text = self._take_whole()
        while self._pending.startswith('"') and not _MAY_END.fullmatch(self._pending):
            if _NEXT_ARGUMENT.match(self._pending):
                self._has_ended = True
                break
            # The model did not escape it. To end here could turn one command into another.
            self._pending = self._pending[1:]
            text += '"' + self._take_whole()
        return text

    def flush(self) -> str:
        """The input, if the model laid out its arguments in some other way."""
        if self._has_begun:
            return ""
        try:
            arguments = load_slowly(self._pending.encode(), strict=False)
        except ValueError:
            return ""  # it was cut short
        if isinstance(arguments, dict):
            only = next(iter(arguments.values())) if len(arguments) == 1 else None
            arguments = arguments.get(CUSTOM_ARGUMENT, only)
        return arguments if isinstance(arguments, str) else self._pending

    def _take_whole(self) -> str:
        whole = _WHOLE.match(self._pending)
        assert whole
        self._pending = self._pending[whole.end() :]
        # A backslash that escapes nothing stands for itself.
        text = _ESCAPE.sub(lambda found: r"\\" if found[1] else found[0], whole[0])
        return str(load_slowly(f'"{text}"'.encode(), strict=False))
