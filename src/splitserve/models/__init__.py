"""What a model is, and how its files are read.

The path: `description` says whether a model takes the tuned path, which is described here, or the
    one in `general`. `cache_plan` packs what the layers of either keep into cache groups.
The model: `families` is the registry, `spec` reads `config.json` into a `ModelSpec`, and `decoder`
    is the one definition that runs every family, written in the operations of `kernels`.
The configuration: `config_keys`, `rope_config` and `quantisation_config` each read or refuse keys.
The files: `checkpoint` finds or downloads them, and `weight_checks` names what is wrong with them.
    `tensor_files` maps their tensors, and `tensor_hashes` hashes them once.
The weights: `weights` gives them to a model. `formats`, `fp4_formats` and `stored_experts` know how
    checkpoints store them, and `linear` keeps one quantised on the general path.

`spec`, `checkpoint` and the readers of the configuration do not import torch.
"""
