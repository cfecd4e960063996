"""The check of the kernels at a worker's start, in Triton's interpreter."""

import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

from splitserve.backends.checks import at_start
from splitserve.backends.checks.synthetic import server_options, small_spec
from splitserve.backends.cuda import rowwise, sampler
from splitserve.backends.cuda.attention import PagedAttention
from splitserve.backends.cuda.card import Card
from splitserve.backends.cuda.experts import ExpertLayer
from splitserve.backends.cuda.products import Products
from splitserve.core.errors import StartupError
from splitserve.engine.ranks import Ranks
from splitserve.models.quantisation import Quantisation
from splitserve.models.spec import MoeConfig, load_spec
from splitserve.worker.devices import load_runner

CARD = Card(device=torch.device("cpu"), capability=80, processors=8, shared_bytes=166_912)
PLAIN = small_spec(heads=2, kv_heads=1, head_dim=16, hidden_size=32, intermediate_size=32)
QUANTISED = dataclasses.replace(PLAIN, quantisation=Quantisation(method="awq", bits=4, group=16))
EXPERTS = dataclasses.replace(PLAIN, mixture=MoeConfig(experts=64, per_token=1, width=16))
OPTIONS = server_options(torch.float16)


def start(spec, options=OPTIONS, wrong=None):
    """`wrong` is a kernel's owner, its name, and the argument to spoil, or None for its result."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(at_start, "_STEPS", [[(1, 33), (20, 20)]])  # the interpreter is slow
        if wrong:
            owner, name, place = wrong
            right = getattr(owner, name)

            def spoiled(*arguments, **keywords):
                result = right(*arguments, **keywords)
                (result if place is None else arguments[place]).add_(1)
                return result

            patch.setattr(owner, name, spoiled)
        at_start.check_kernels(CARD, spec, options)


def start_with_a_wrong(kernel):
    spec, wrong = {
        "attention": (PLAIN, (PagedAttention, "__call__", 1)),
        "sampler": (PLAIN, (sampler, "sample", 0)),
        "norm": (PLAIN, (rowwise, "rms_norm", None)),
        "product": (QUANTISED, (Products, "__call__", None)),
        "expert": (EXPERTS, (ExpertLayer, "__call__", None)),
    }[kernel]
    start(spec, wrong=wrong)


def no_collective(part):
    raise AssertionError("the other ranks are busy with their own cards")


def test_right_kernels_pass_on_one_rank_of_a_model_with_every_feature(interpreted):
    features = {"qkv_bias": True, "qk_norm": True, "sliding_window": 9, "intermediate_size": 64}
    spec = dataclasses.replace(QUANTISED, mixture=EXPERTS.mixture, **features)
    options = dataclasses.replace(OPTIONS, has_8_bit_kv=True, ranks=Ranks(1, 2, no_collective))
    interpreted(start, spec, options)


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        ("attention", "attention"),
        ("sampler", "sampling"),
        ("norm", "a step with plain weights"),
        ("product", "a step with weights of int4 in groups of 16"),
        ("expert", "a layer of experts with plain weights"),
    ],
)
def test_a_wrong_kernel_stops_the_start_and_is_named(interpreted, kernel, named):
    with pytest.raises(StartupError, match=rf"\(sm_80\), {named} in torch.float16 differs"):
        interpreted(start_with_a_wrong, kernel)


def test_a_worker_on_a_gpu_checks_before_it_loads(tiny, monkeypatch):
    monkeypatch.setattr(Card, "current", lambda: CARD)
    monkeypatch.setattr(at_start, "check_kernels", mock.Mock(side_effect=StartupError("differs")))
    with pytest.raises(StartupError, match="differs"):
        load_runner(Path(tiny), load_spec(Path(tiny)), OPTIONS, "cuda")


def test_a_head_that_fp8_kv_cannot_hold_is_refused_by_name():
    spec = dataclasses.replace(PLAIN, head_dim=18)
    with pytest.raises(StartupError, match="multiple of 4, and the model's is 18"):
        at_start.check_kernels(CARD, spec, dataclasses.replace(OPTIONS, has_8_bit_kv=True))


def test_a_card_before_sm_80_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: mock.Mock(major=7, minor=5))
    with pytest.raises(StartupError, match="sm_75; sm_80 or newer"):
        Card.current()
