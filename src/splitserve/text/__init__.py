"""Everything between text and tokens.

Tokens: `vocabulary` loads a model's tokenizer, `tokenizer` encodes with it, and `detokenizer`
    turns an answer back into text. `tokenizer` also reads the model's sampling defaults.
Chat templates: `chat_template` writes the prompt, and `control_tokens` keeps a client's text from
    becoming control tokens.
Tool calls and reasoning: `markup` has the formats, and `markup_reader` finds them in an answer.
Grammars: `grammar` writes one for a request, `grammar_compiler` tries it out and compiles it,
    and `schemas` rewrites the JSON schemas in it.
"""
