"""Rewrites a client's JSON schema in the keywords that llguidance enforces exactly.

llguidance refuses some keywords and only approximates others, so a schema goes through three steps.
`rewrite` is the entry point that runs them.

1. `reader` turns a schema of any draft into a graph of nodes (`node`), with references resolved.
2. `expansion` multiplies out allOf, anyOf, oneOf, not and if, as one multiplies out brackets. The
   result is a list of cases (`case`). A value is valid if it fits any one case, and a case has no
   choices left in it. `negation` lists how a value can violate a schema, for not, if and oneOf.
3. `writer` writes the cases as one anyOf, with `scalars` for strings and numbers and `containers`
   for arrays and objects. Each item and each property goes through steps 2 and 3 in its turn.

    {"type": "integer", "oneOf": [{"maximum": 5}, {"minimum": 3}]}   becomes
    {"anyOf": [{"type": "integer", "maximum": 2}, {"type": "integer", "minimum": 6}]}

Some schemas have no exact form. A strict one (structured output, or a strict tool) is then narrowed
or refused, so it never admits an invalid document. A lenient one (any other tool) is widened, so it
is never refused.
"""
