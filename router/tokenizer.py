"""The model's tokenizer, chat template and end-of-sequence ids."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from splitserve.checkpoint import tokenizer_digest
from splitserve.errors import InvalidRequestError, StartupError
from splitserve.model_spec import read_json
from splitserve.router.inputs import Chat


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        try:
            self._wrapper: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            self.backend = self._wrapper.backend_tokenizer
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise StartupError(f"cannot load the tokenizer in {folder}: {cause}") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        self.digest = tokenizer_digest(folder)
        self.longest_token_chars = max(map(len, self.backend.get_vocab()))
        eos: list[int | None] = [self._wrapper.eos_token_id]
        for file in (folder / "config.json", folder / "generation_config.json"):
            ids = read_json(file).get("eos_token_id") if file.exists() else None
            eos += ids if isinstance(ids, list) else [ids]
        self.eos_ids = frozenset(token for token in eos if token is not None)

    def render(self, chat: Chat) -> str:
        if not self._wrapper.chat_template:
            raise InvalidRequestError(
                "messages: this model has no chat template; send a prompt instead", "messages"
            )
        messages = [message.model_dump(exclude_none=True) for message in chat.messages]
        try:
            text: str = self._wrapper.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequestError(
                f"messages: the model's chat template refuses them: {error}", "messages"
            ) from None
        return text

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form is the one that releases the GIL.
        (encoding,) = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids
