"""What becomes of a field that a request's type does not have: it is ignored, or refused."""

import difflib
from collections.abc import Collection, Mapping

MAX_UNKNOWN = 64  # in one object
_NAME_CHARS = 64
_NEAR_RATIO = 0.85


class UnknownFieldError(ValueError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


def check_ignorable(
    fields: Mapping[str, object], known: Collection[str], unsupported: Mapping[str, str]
) -> None:
    """Raises for one that would change the answer, or that looks like a misspelt known name.

    `unsupported` gives, for each name of the first kind, what to do instead.
    """
    if len(fields) > MAX_UNKNOWN:
        raise ValueError(f"it has {len(fields):,} unknown keys; the limit is {MAX_UNKNOWN}")
    for name, value in fields.items():
        if name not in unsupported:
            if meant := _near_miss(name, known):
                raise UnknownFieldError(name, f"no such parameter; did you mean {meant}?")
        elif value is not False and value not in ("", [], {}):  # these switch a feature off
            advice = f"; {unsupported[name]}" if unsupported[name] else ""
            raise UnknownFieldError(name, f"this parameter is not supported{advice}")


def _near_miss(name: str, known: Collection[str]) -> str | None:
    """Case and separators do not count, nor do swapped letters."""
    if len(name) > _NAME_CHARS:
        return None
    letters = _letters(name)
    by_letters = {_letters(each): each for each in known if abs(len(each) - len(name)) <= 2}
    swapped = [each for each in by_letters if sorted(each) == sorted(letters)]
    close = swapped or difflib.get_close_matches(letters, by_letters, n=1, cutoff=_NEAR_RATIO)
    return by_letters[close[0]] if close else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))
