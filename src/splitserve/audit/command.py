"""Runs an audit: from a file and a model's name to the report."""

import asyncio
from pathlib import Path

from splitserve.audit.divergence import Tokens, pack, shared_start, unpack
from splitserve.audit.estimate import audit_prompts
from splitserve.audit.prompt_file import read_prompts, tokenize_all
from splitserve.audit.report import report_lines
from splitserve.checkpoint import fetch_description
from splitserve.config import Config
from splitserve.errors import InvalidRequestError
from splitserve.model_spec import read_json
from splitserve.router.chat_inputs import Chat
from splitserve.router.tokenizer import Tokenizer


def audit_file(path: Path, config: Config) -> str:
    numbered = read_prompts(path)  # first, so that a bad file does not wait for a download
    folder = fetch_description(config.model, config.revision)
    tokenizer = Tokenizer(folder)
    stated = read_json(folder / "config.json").get("vocab_size")
    vocab_size = stated or tokenizer.backend.get_vocab_size()
    prompts = asyncio.run(tokenize_all(numbered, tokenizer, vocab_size))
    audit = audit_prompts(prompts, config.block_size, _reply_marker(tokenizer))

    def decode(prompt: int, start: int, end: int) -> str:
        return tokenizer.decode(unpack(prompts[prompt][start:end]))

    lines = [line for line, _ in numbered]
    return "\n".join(report_lines(audit, prompts, lines, decode, config.block_size))


def _reply_marker(tokenizer: Tokenizer) -> Tokens:
    """What follows a user's message when an answer comes next, or nothing without a template."""
    endings = []
    for question in "ab":
        chat = Chat.model_validate({"messages": [{"role": "user", "content": question}]})
        try:
            text, _ = tokenizer.template.render(chat)
        except InvalidRequestError:
            return ""
        endings.append(pack(tokenizer.encode(text, add_special_tokens=False))[::-1])
    return shared_start(*endings)[::-1]
