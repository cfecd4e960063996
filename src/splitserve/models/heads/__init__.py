"""Draft heads: small networks that guess later tokens from a model's hidden states."""
