"""A gRPC client that knows the API only by reflection."""

import asyncio
import json
import subprocess

from splitserve.client import AsyncClient
from support.clusters import cluster_of
from support.kube_server import needs

pytestmark = needs("grpcurl")


async def test_grpcurl_streams_an_answer_by_reflection(tiny):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    sampling = {"max_tokens": 16, "temperature": 0}
    request = json.dumps({"messages": messages, "sampling": sampling})
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        address = cluster.front.address
        command = ["grpcurl", "-plaintext", "-d", request, address]
        command.append("splitserve.v1.Inference/Generate")
        output = await asyncio.to_thread(subprocess.check_output, command, text=True)
        async with AsyncClient(address) as client:
            expected = await client.generate(messages, **sampling)
    responses = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(response.get("text", "") for response in responses) == expected.text != ""
    assert expected.finish_reason in responses[-1].values()
    assert responses[-1].keys() >= {"usage", "route"}
