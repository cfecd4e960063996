"""TLS, the admin token and the cluster's secret."""

import logging
import ssl

import grpc
import httpx
import pytest

from splitserve.client import AsyncClient, UnavailableError
from splitserve.config import Config
from splitserve.core.errors import StartupError
from splitserve.router.admission.keys import Keys
from splitserve.router.workers.registry import WorkerRegistry
from splitserve.rpc.channels import Channels
from splitserve.rpc.tls import read_authority
from splitserve.v1.controller_pb2 import Member
from support.certificates import write_certificates
from support.clusters import cluster_of, random_prompt
from support.waiting import until

INTERNAL_CALLS = ["Decode/Attach", "Prefill/Lease", "BlockSource/ReadBlocks", "Doctor/Examine"]


async def status_of(channel, method, metadata=()):
    """It writes nothing: gRPC reports a write that races a refusal as INTERNAL."""
    async with channel:
        call = channel.stream_stream(f"/splitserve.v1.{method}")(metadata=metadata)
        try:
            await call.read()
        except grpc.aio.AioRpcError as error:
            return error.code()
        return grpc.StatusCode.OK


async def test_both_fronts_speak_only_tls(tiny, tmp_path):
    ca, cert, key = write_certificates(tmp_path)
    async with cluster_of(tiny, ["colocated-0"], ssl_certfile=cert, ssl_keyfile=key) as cluster:
        async with AsyncClient(cluster.front.address, tls=ca) as client:
            assert (await client.generate("Go", max_tokens=2)).token_ids
        url = cluster.front.http.base_url.copy_with(scheme="https")
        async with httpx.AsyncClient(
            base_url=url, verify=ssl.create_default_context(cafile=ca)
        ) as http:
            assert (await http.post("/v1/completions", json={"prompt": "Go"})).is_success
        with pytest.raises(httpx.TransportError):
            await cluster.front.http.get("/healthz")
        for tls in (False, True):  # the public authorities do not know it
            async with AsyncClient(cluster.front.address, tls=tls) as client:
                with pytest.raises(UnavailableError):
                    await client.generate("Go")


@pytest.mark.parametrize("transport", ["ucx", "grpc"])
async def test_workers_take_only_callers_with_the_secret(tiny, transport, caplog):
    async with cluster_of(tiny, cluster_secret="hunter2", transport=transport) as cluster:
        assert (await cluster.same(random_prompt(70, 0))).route.transferred_tokens == 64
        address = cluster.addresses["decode-0"]
        for channels in (Channels(Config()), Channels(Config(cluster_secret="hunter3"))):
            for method in INTERNAL_CALLS:
                code = await status_of(channels.channel(address), method, channels.metadata)
                assert code == grpc.StatusCode.UNAUTHENTICATED
        registry = WorkerRegistry("", channels, 60)
        with caplog.at_level(logging.ERROR):
            registry.set_members([Member(id="decode-0", address=address)])
            await until(lambda: registry.status()[0]["state"] == "mismatched")
        await registry.close()
        assert "cluster_secret" in caplog.text and "hunter" not in caplog.text


async def test_mutual_tls_takes_only_certificates_of_the_clusters_authority(tiny, tmp_path):
    ca, cert, key = write_certificates(tmp_path)
    _, foreign_cert, foreign_key = write_certificates(tmp_path / "foreign")
    tls = {"cluster_certfile": cert, "cluster_keyfile": key, "cluster_ca_certs": ca}
    async with cluster_of(tiny, **tls) as cluster:
        assert (await cluster.same(random_prompt(70, 0))).route.transferred_tokens == 64
        address = cluster.addresses["decode-0"]
        foreign = tls | {"cluster_certfile": foreign_cert, "cluster_keyfile": foreign_key}
        anonymous = grpc.ssl_channel_credentials(read_authority(ca))
        channels = [Channels(Config(**each)).channel(address) for each in (tls, foreign, {})]
        channels.append(grpc.aio.secure_channel(address, anonymous))
        codes = [(await status_of(channel, "Decode/Attach")).name for channel in channels]
        assert codes == ["OK", "UNAVAILABLE", "UNAVAILABLE", "UNAVAILABLE"]


def test_a_bad_certificate_is_named(tmp_path):
    ca, cert, key = write_certificates(tmp_path)
    good = {"cluster_certfile": cert, "cluster_keyfile": key, "cluster_ca_certs": ca}
    for name in good:
        for wrong in (str(tmp_path / "missing"), str(tmp_path / "ca-key.pem")):
            with pytest.raises(StartupError, match=wrong):
                Channels(Config(**good | {name: wrong}))


def test_listening_beyond_loopback_without_secrets_takes_a_flag():
    for check, setting in (
        (Keys, "api_key"),
        (lambda c: Channels(c).check(c.host), "cluster_secret"),
    ):
        with pytest.raises(StartupError, match=f"{setting.replace('_', '-')}.*--allow-unauth"):
            check(Config(host="0.0.0.0"))
        for enough in ({setting: "secret"}, {"allow_unauthenticated": True}):
            check(Config(host="0.0.0.0", **enough))


@pytest.mark.parametrize(
    ("settings", "headers", "status"),
    [
        ({}, {}, 404),
        ({}, {"origin": "http://localhost"}, 403),
        ({"api_key": "key"}, {"authorization": "Bearer key"}, 403),
        ({"api_key": "key", "admin_token": "root"}, {"authorization": "Bearer key"}, 401),
        ({"admin_token": "root"}, {}, 401),
        ({"api_key": "key", "admin_token": "root"}, {"authorization": "bearer root"}, 404),
    ],
)
async def test_draining_needs_the_admin_token_wherever_there_is_any_secret(
    tiny, settings, headers, status
):
    async with cluster_of(tiny, ["colocated-0"], **settings) as cluster:
        body = {"worker": "nobody" if status == 404 else "colocated-0"}
        response = await cluster.front.http.post("/admin/drain", json=body, headers=headers)
        assert response.status_code == status
        assert (await cluster.front.http.get("/admin/status")).json()["workers"][0][
            "state"
        ] == "ready"
