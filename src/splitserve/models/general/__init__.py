"""The general path: runs a family's code from transformers, over our cache."""
