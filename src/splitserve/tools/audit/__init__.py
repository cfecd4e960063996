"""Finds what keeps a sample of prompts from sharing its prefix, with no cluster."""
