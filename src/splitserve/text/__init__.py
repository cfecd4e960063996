"""Between text and tokens: tokenizer, chat templates, grammars and tool calls."""
