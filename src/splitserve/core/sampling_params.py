"""The parameters that shape the draw of each token. This is their only declaration.

The request types, the Python client, a worker's job and the engine all take them from here by
name. A new one also needs a field of that name in the protos `Sampling` and `Job`.
"""

from typing import Annotated, NamedTuple, TypedDict, get_args, get_type_hints


class Spec(NamedTuple):
    default: float
    minimum: float
    maximum: float | None = None
    also_off: float | None = None  # a value beside the default that a beam search accepts
    from_model: bool = False  # the model's generation_config.json may replace the default


class SamplingParams(TypedDict, total=False):
    temperature: Annotated[float, Spec(1.0, 0, 100, also_off=0, from_model=True)]
    top_p: Annotated[float, Spec(1.0, 0, 1, from_model=True)]
    top_k: Annotated[int, Spec(0, -1, also_off=-1, from_model=True)]
    min_p: Annotated[float, Spec(0.0, 0, 1, from_model=True)]
    repetition_penalty: Annotated[float, Spec(1.0, 0.01, 100, from_model=True)]
    frequency_penalty: Annotated[float, Spec(0.0, -2, 2)]
    presence_penalty: Annotated[float, Spec(0.0, -2, 2)]


TYPES: dict[str, type] = get_type_hints(SamplingParams)
SPECS: dict[str, Spec] = {
    name: get_args(hint)[1] for name, hint in SamplingParams.__annotations__.items()
}
