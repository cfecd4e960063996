"""How models write their tool calls and their reasoning.

`known` has one description for each format, in the terms of `layout`. The rest follows from those:

    reading  `call_heads` finds a call's name, and `arguments` turns what follows into JSON text,
             with `literals` for Python's spelling, `value_kinds` for types and `value_ends`
             for the end of a bare value.
             `whole_calls` reads a JSON call that cannot be streamed.
    grammar  `lark` spells a layout's text, and `argument_grammar` has non-JSON arguments.
"""
