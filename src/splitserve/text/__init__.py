"""Everything between text and tokens.

Tokens: `vocabulary` loads a model's tokenizer, `tokenizer` encodes with it, and `detokenizer`
    turns an answer back into text. `tokenizer` also reads the model's sampling defaults.
Chat templates: `chat_template` writes the prompt. `template_traits` finds what a template takes,
    `history` adapts past messages to that, and `tool_prompt` spells out what it would drop.
    `control_tokens` keeps a client's text from becoming control tokens.
Tool calls and reasoning: `formats` describes them, `markup` says which a request's answers may
    hold, and `markup_reader` finds them there and hands them to `reported_calls`.
Grammars: `grammar` writes one for a request, `grammar_compiler` tries it out and compiles it,
    and `schemas` rewrites the JSON schemas in it.
"""
