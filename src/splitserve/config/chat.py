"""The settings of how a conversation becomes a prompt, and how an answer is read."""

from splitserve.config.fields import Settings


class ChatSettings(Settings):
    """Chat"""

    chat_template: str | None = None
    """A Jinja template to use instead of the model's: a file, or the template itself."""
    tool_call_parser: str = "auto"
    """The format of the model's tool calls. `auto` takes it from the chat template."""
    reasoning_parser: str = "auto"
    """The format of the model's reasoning. `auto` takes it from the chat template."""
