import math

import torch

from splitserve.models.rope import rope_table
from splitserve.models.spec import ModelSpec


def test_the_table_is_correctly_rounded_so_every_worker_has_the_same():
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size", "layers"], 2)
    sizes |= {"heads": 1, "kv_heads": 1, "head_dim": 2, "max_positions": 8192}
    spec = ModelSpec(norm_eps=1e-5, rope={"rope_type": "default", "rope_theta": 1e4}, **sizes)
    expected = torch.tensor([[math.cos(p), math.sin(p)] for p in range(8192)])
    assert torch.equal(rope_table(spec, 8192), expected)
