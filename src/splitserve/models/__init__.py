"""What a model is, and how its files are read.

The model: `families` is the registry, `spec` reads `config.json` into a `ModelSpec`, and `decoder`
    is the one definition that runs every family, written in the operations of `kernels`.
The configuration: `config_keys`, `rope_config` and `quantisation` each read or refuse some keys.
The files: `checkpoint` finds or downloads them, and `weight_checks` names what is wrong with them.
The weights: `weights` gives them to the decoder, and `formats` knows how checkpoints store them.

Only `decoder`, `kernels`, `rope`, `quantised`, `weights` and `formats` import torch.
"""
