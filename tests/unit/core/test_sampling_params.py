"""A declared sampling parameter gets from every protocol to the engine."""

import pytest

from splitserve.client.messages import generate_request
from splitserve.core.sampling_params import SPECS, TYPES
from splitserve.core.tenancy import Tenancy
from splitserve.decode_worker.jobs import sequence_of
from splitserve.engine.sequence import GenerationParams
from splitserve.router.admission.quotas import Queue, Quota, RequestContext
from splitserve.router.admission.request import shared_job
from splitserve.router.api.grpc.messages import read_generate
from splitserve.v1.decode_pb2 import Job
from splitserve.v1.inference_pb2 import Sampling

ALWAYS_SENT = ("temperature", "top_p")  # by routers of every release


@pytest.mark.parametrize("message", [Sampling, Job])
def test_the_protos_have_every_declared_parameter(message):
    missing = SPECS.keys() - message.DESCRIPTOR.fields_by_name.keys()
    assert not missing, (
        f"add {', '.join(sorted(missing))} to the message {message.__name__} in "
        f"proto/{message.DESCRIPTOR.file.name}, and regenerate the stubs"
    )


@pytest.mark.parametrize("name", SPECS)
def test_a_parameter_reaches_the_engine(name):
    spec = SPECS[name]
    value = TYPES[name](spec.maximum or 7)
    if value == spec.default:
        value = spec.minimum
    _, sampling, _ = read_generate(generate_request("Go", {name: value}).SerializeToString())
    context = RequestContext(Quota(Tenancy(), 1), Queue(1), None)
    job = shared_job(sampling, frozenset(), "", 1000, context)
    expected = {each: SPECS[each].default for each in SPECS} | {name: value}
    assert sequence_of(job, None, 1000).params.sampling == expected


@pytest.mark.parametrize("name", [name for name in SPECS if name not in ALWAYS_SENT])
def test_a_parameter_that_an_older_router_omits_has_its_default(name):
    value = sequence_of(Job(), None, 1000).params.sampling[name]
    assert value == SPECS[name].default, f"make {name} optional in the message Job"


def test_the_engine_refuses_a_parameter_that_is_not_declared():
    with pytest.raises(TypeError, match="temprature"):
        GenerationParams(max_tokens=1, temprature=1)
