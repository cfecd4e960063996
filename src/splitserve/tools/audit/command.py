"""Runs an audit: from a file and a model's name to the report."""

import asyncio
from pathlib import Path

from splitserve.config import Config
from splitserve.core.errors import InvalidRequestError
from splitserve.core.model_files import read_json
from splitserve.core.requests.chat import Chat
from splitserve.models.checkpoint import fetch_description
from splitserve.text.tokenizer import Tokenizer
from splitserve.tools.audit.divergence import Tokens, pack, shared_start, unpack
from splitserve.tools.audit.estimate import audit_prompts
from splitserve.tools.audit.prompt_file import read_prompts, tokenize_all
from splitserve.tools.audit.report import report_lines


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
