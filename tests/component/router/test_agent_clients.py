"""Each client finishes a tool loop, with the choice of tool left to the model.

The model is a scripted one. To try a trained one under `splitserve up`, set AGENT_MODEL to its name
or its folder. The clients send no temperature unless AGENT_TEMPERATURE is set.
"""

import os
import socket

import pytest
import pytest_asyncio

from splitserve.rpc.network import is_loopback
from support.agent_loops import LOOPS, QUESTION, QUIET, TEMPERATURE, Agent, import_clients
from support.clusters import cluster_of
from support.processes import FREE_PORTS, Server
from support.scripted_model import call_text, write_scripted_checkpoint

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.filterwarnings("ignore::UserWarning:pydantic"),  # about LiteLLM's own types
]

REPLIES = {
    QUESTION: call_text("get_weather", '{"city": "Paris"}'),
    f"{TEMPERATURE} degrees": f"It is {TEMPERATURE} degrees in Paris.",
}


@pytest.fixture(scope="module")
def other_hosts():
    """Switches the clients' telemetry off. A look-up of another host is refused, and listed."""
    hosts, look_up = [], socket.getaddrinfo

    def loopback_only(host, *rest, **options):
        if not is_loopback(host.decode() if isinstance(host, bytes) else host):
            hosts.append(host)
            raise socket.gaierror(f"{host} is not on this machine")
        return look_up(host, *rest, **options)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        patch.setattr(socket, "getaddrinfo", loopback_only)
        import_clients()
        yield hosts


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def url(tmp_path_factory, other_hosts):
    if model := os.environ.get("AGENT_MODEL"):
        options = ["--served-model-name", "tiny", "--max-model-len", 2048, *FREE_PORTS]
        with Server("up", "--model", model, *options) as server:
            yield server.wait_until_up().url
    else:
        folder = write_scripted_checkpoint(tmp_path_factory.mktemp("scripted"), REPLIES)
        async with cluster_of(folder, kv_blocks=256) as cluster:
            yield str(cluster.front.http.base_url)


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", LOOPS)
async def test_a_client_calls_the_tool_and_answers_with_its_result(url, other_hosts, loop, streams):
    temperature = os.environ.get("AGENT_TEMPERATURE")
    agent = Agent(url, "tiny", streams, {"temperature": float(temperature)} if temperature else {})
    answer = await loop(agent)
    print(f"called for {agent.asked_cities}, and answered {answer!r}")
    assert agent.asked_cities and all("Paris" in city for city in agent.asked_cities)
    assert TEMPERATURE in answer
    assert not other_hosts
