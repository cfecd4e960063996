"""The prefill role: computes prompts for peers and lends them the blocks."""
