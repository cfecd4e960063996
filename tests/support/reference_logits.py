"""Runs a checkpoint through the model definition and the reference kernels."""

import numpy as np
import torch

from splitserve.backends.reference import ReferenceKernels, ReferenceStep
from splitserve.engine.batch import Batch
from splitserve.models.decoder import Decoder
from splitserve.models.rope import rope_table
from splitserve.models.spec import load_spec
from splitserve.models.weights import SafetensorsWeights

TOKENS = torch.arange(60) * 37 % 256


def reference_logits(folder, tokens=TOKENS):
    spec = load_spec(folder)
    weights = SafetensorsWeights(folder, spec.quantisation)
    decoder = Decoder(spec, weights, ReferenceKernels(spec))
    weights.refuse_unread()
    count = len(tokens)
    rows, one = np.arange(count), np.arange(2)
    batch = Batch(tokens.numpy(), rows, rows, one * count, np.array([count]), one, one, rows)
    pool = torch.zeros(1, spec.kv_heads, spec.layers, 2, count, spec.head_dim)
    return decoder.forward(ReferenceStep(batch, pool, rope_table(spec, count)))
