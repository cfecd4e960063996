"""The sampling that a model's makers recommend, from its generation_config.json."""

from pathlib import Path
from typing import Any

from splitserve.core.errors import InvalidRequestError, StartupError
from splitserve.core.model_files import read_optional_json
from splitserve.core.requests.sampling import Sampling, parse

_NAMES = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
_NAMES["max_new_tokens"] = "max_tokens"


def read_defaults(folder: Path) -> dict[str, Any]:
    file = folder / "generation_config.json"
    given = read_optional_json(file)
    values = {ours: given[name] for name, ours in _NAMES.items() if given.get(name) is not None}
    if given.get("do_sample") is False:
        values["temperature"] = 0
    try:
        return parse(Sampling, values).model_dump(exclude_unset=True)
    except InvalidRequestError as error:
        name = next(name for name, ours in _NAMES.items() if ours == error.field)
        raise StartupError(f"{file}: {name}:{str(error).partition(':')[2]}") from None
