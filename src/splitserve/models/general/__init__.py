"""The general path: runs a family's code from transformers, over our cache.

Describing: `configuration`, `ignored_keys` and `positions` read `config.json`, `skeleton` builds
    the model with no weights, `trace` runs it on zeros, and `survey` makes a `spec` of all that.
    `survey_process` does it for a process that has no torch.
Loading: `sharding` decides a rank's share, `tensor_names` finds it, and `loading` reads it.
Running: `model` runs a `step`, with `attention`, `experts`, and the `mixer`s in `families`.
"""
