"""Every kind of request, as a function of a seed. Each fits in 512 tokens."""

import random
from typing import NamedTuple

from splitserve.client import Prompt, Sampling

_RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 24},
        "sizes": {"type": "array", "items": {"enum": ["small", "large"]}, "minItems": 4},
    },
    "required": ["name", "sizes"],
}
_KINDS: dict[str, Sampling] = {
    "greedy": {"temperature": 0, "ignore_eos": True},
    "sampled": {"temperature": 0.9, "top_p": 0.9, "ignore_eos": True},
    "penalised": {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "min_tokens": 16},
    "stopped": {"stop": ["zz", "\n\n"], "min_tokens": 8},
    "parallel": {"n": 3, "ignore_eos": True},
    "scored": {"logprobs": True, "top_logprobs": 2, "echo": True, "ignore_eos": True},
    "json": {"structured_outputs": {"json": _RECORD}},
    "regex": {"structured_outputs": {"regex": "([a-z]{2,6} ){20}"}, "n": 2},
    "beams": {"use_beam_search": True, "n": 2, "max_tokens": 16},
    "chat": {"temperature": 0.7},
}


class Request(NamedTuple):
    kind: str
    prompt: Prompt
    sampling: Sampling
    tenant: int


def mixed_requests(count: int, tenants: int, rng: random.Random) -> list[Request]:
    stems = [rng.choices(range(256), k=length) for length in (0, 0, 48, 160)]
    requests = []
    for index in range(count):
        kind = rng.choice(list(_KINDS))
        prompt: Prompt = rng.choice(stems) + rng.choices(range(256), k=rng.choice([5, 17, 40, 130]))
        if kind == "chat":
            prompt = [{"role": "user", "content": f"Tell me about the number {index}."}]
        sampling: Sampling = {"seed": index, "max_tokens": rng.randint(16, 96)}
        requests.append(Request(kind, prompt, sampling | _KINDS[kind], rng.randrange(tenants)))
    return requests
