"""Rewrites a client's JSON schema in the keywords that llguidance enforces exactly.

`reader` gives every draft one form, `cases` and `negation` multiply out the keywords that combine
schemas, and `writer` writes each case. Where no exact form exists, a strict schema is narrowed or
refused, so it never admits an invalid document, and a lenient one is widened.
"""
