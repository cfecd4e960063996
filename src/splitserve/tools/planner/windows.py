"""What sliding windows take off an estimate's prices for attention."""

from collections.abc import Sequence

from splitserve.models.spec import ModelSpec
from splitserve.tools.planner.hardware import Hardware


def windowed_layers(spec: ModelSpec) -> int:
    return sum(spec.window(layer) is not None for layer in range(spec.layers))


def within_windows(
    hardware: Hardware, spec: ModelSpec, lengths: Sequence[tuple[int, int]]
) -> Hardware:
    """For requests of those prompt and output tokens.

    A step's cost is linear in its context, so each price shrinks by the share of those requests'
    context that lies outside the windows, as it does in a worker's own fit.
    """
    if not (hardware.is_estimate and (window := spec.sliding_window)):
        return hardware

    def share(spans: Sequence[tuple[int, int]]) -> float:
        whole = sum(end**2 - start**2 for start, end in spans)
        outside = sum(max(e - window, 0) ** 2 - max(s - window, 0) ** 2 for s, e in spans)
        return 1 - windowed_layers(spec) / spec.layers * outside / whole

    step = hardware.step
    prompts, answers = [(0, p) for p, _ in lengths], [(p, p + output) for p, output in lengths]
    prices = {
        "ms_per_prompt_pair": step.ms_per_prompt_pair * share(prompts),
        "ms_per_attended_token": step.ms_per_attended_token * share(answers),
    }
    return hardware.model_copy(update={"step": step.model_copy(update=prices)})
