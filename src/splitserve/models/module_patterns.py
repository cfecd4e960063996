"""Finds modules by the names, globs and regular expressions that quantisers list them by."""

import re
from collections.abc import Iterable

EXPERTS = r"\.experts(\.|$)"
_ONE_EXPERT = re.compile(r"\.experts\.\d+\..*")
# A multimodal checkpoint has its text model under one of these, and a text model's names may not.
_WRAPPERS = re.compile(r"^((model|language_model|backbone)\.)+")


def any_module(listed: Iterable[object]) -> str:
    """A regular expression that finds the listed modules, and those inside them."""
    # A list may name each of thousands of experts. A layer's experts are estimated as one module.
    patterns = {_pattern(_ONE_EXPERT.sub(".experts", str(name))) for name in listed}
    return "|".join(f"(?:{pattern})" for pattern in sorted(patterns))


def _pattern(name: str) -> str:
    if name.startswith("re:"):
        try:
            re.compile(f"(?:{name[3:]})")
        except re.error:
            return "(?!)"  # an estimate is no reason to refuse a model
        return f"^(?:{name[3:]})"
    glob = re.escape(_WRAPPERS.sub("", name)).replace(r"\*", ".*")
    return rf"(?:^|\.){glob}(?:\.|$)"
