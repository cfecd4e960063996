"""Loads a model's tokenizer, for the router and for the workers' grammars alike."""

from pathlib import Path
from typing import Any

from splitserve.errors import StartupError
from splitserve.model_spec import read_json


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer, whose `backend_tokenizer` neither pads nor truncates."""
    from transformers import AutoTokenizer  # takes seconds to import

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from error
    return tokenizer


def end_token_ids(folder: Path, tokenizer: Any) -> list[int]:
    """Every id that the tokenizer or the model's files call an end of sequence."""
    found: list[int | None] = [tokenizer.eos_token_id]
    for file in (folder / "config.json", folder / "generation_config.json"):
        ids = read_json(file).get("eos_token_id") if file.exists() else None
        found += ids if isinstance(ids, list) else [ids]
        if not all(token is None or type(token) is int for token in found):
            raise StartupError(f"eos_token_id in {file} must be token ids, not {ids!r}")
    known = range(len(tokenizer))
    return [token for token in dict.fromkeys(found) if token is not None and token in known]
