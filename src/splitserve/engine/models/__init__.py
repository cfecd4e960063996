"""The model definition and what feeds it: weights and rotary tables."""
