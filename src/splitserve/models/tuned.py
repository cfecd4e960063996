"""Chooses the forward pass that a tuned runner runs."""

from splitserve.engine.runner import RunnerOptions
from splitserve.models.decoder import Decoder
from splitserve.models.heads.eagle3 import Eagle3
from splitserve.models.heads.eagle3_spec import Eagle3Spec
from splitserve.models.kernels import Array, Experts, Kernels, Matrix, Step
from splitserve.models.spec import ModelSpec
from splitserve.models.weights import Weights


def tuned_model(
    spec: ModelSpec,
    weights: Weights,
    kernels: Kernels[Array, Matrix, Experts, Step],
    options: RunnerOptions,
) -> Decoder[Array, Matrix, Experts, Step] | Eagle3[Array, Matrix, Experts, Step]:
    if isinstance(spec, Eagle3Spec):
        return Eagle3(spec, weights, kernels)
    return Decoder(spec, weights, kernels, options.ranks, options.kept_layers)
