"""Rotary position tables."""

import numpy as np
import torch

from splitserve.models.spec import ModelSpec


def rope_table(spec: ModelSpec, positions: int) -> torch.Tensor:
    """float32 [positions, head_dim]: cosines in the first half of a row, sines in the second."""
    if spec.rope["rope_type"] == "default":
        exponents = torch.arange(0, spec.head_dim, 2, dtype=torch.float32) / spec.head_dim
        frequencies = 1.0 / spec.rope["rope_theta"] ** exponents
        scale = 1.0
    else:  # imported here, so that the GPU check runs without transformers
        from transformers import LlamaConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        config = LlamaConfig.from_dict(
            {
                "head_dim": spec.head_dim,
                "max_position_embeddings": spec.max_positions,
                "rope_parameters": dict(spec.rope),
            }
        )
        frequencies, scale = ROPE_INIT_FUNCTIONS[spec.rope["rope_type"]](config)
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies).double().numpy()
    # Not torch's: MKL's first call on several threads can be off by 1e-4 (pytorch/pytorch#188792).
    halves = [torch.from_numpy(wave(angles)).float() for wave in (np.cos, np.sin)]
    return torch.cat(halves, dim=1) * scale
