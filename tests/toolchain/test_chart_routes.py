"""The chart's ways in from outside the cluster."""

import pytest

from support.kube_server import needs, rendered
from support.rendered_pods import container, example, pods

pytestmark = needs("helm")

PUBLIC = ["/v1", "/tokenize", "/detokenize"]
NGINX = "nginx.ingress.kubernetes.io/"


def test_nothing_is_exposed_by_default():
    assert not {kind for kind, _ in rendered()} & {
        "Ingress",
        "HTTPRoute",
        "GRPCRoute",
        "InferencePool",
    }


@pytest.mark.parametrize(("secret", "suffix"), [("", ""), ("certificate", "S")])
def test_an_ingress_streams_the_public_paths_in_the_routers_protocol(secret, suffix):
    tls = [{"hosts": ["llm.example.com"], "secretName": "edge"}]
    own = {"className": "nginx", "host": "llm.example.com", "tls": tls}
    own["annotations"] = {NGINX + "proxy-read-timeout": "7200"}
    values = {"ingress": own | {"enabled": True}, "grpcIngress": {"enabled": True}}
    objects = rendered(values | {"tls": {"existingSecret": secret}})
    for protocol, expected in {"http": PUBLIC, "grpc": ["/"]}.items():
        ingress = objects["Ingress", f"splitserve-{protocol}"]
        paths = ingress["spec"]["rules"][0]["http"]["paths"]
        assert [path["path"] for path in paths] == expected
        assert paths[0]["backend"]["service"] == {"name": "splitserve", "port": {"name": protocol}}
        annotations = ingress["metadata"]["annotations"]
        assert annotations[NGINX + "backend-protocol"] == protocol.upper() + suffix
        assert annotations[NGINX + "proxy-buffering"] == "off"
        assert annotations[NGINX + "proxy-body-size"] == str(8 << 20)
        assert annotations[NGINX + "proxy-read-timeout"] == (
            "7200" if protocol == "http" else "3600"
        )
    spec = objects["Ingress", "splitserve-http"]["spec"]
    assert (spec["ingressClassName"], spec["rules"][0]["host"], spec["tls"]) == (
        "nginx",
        "llm.example.com",
        tls,
    )


def test_a_gateway_gets_the_public_paths_with_no_timeout_and_a_pool_of_the_routers():
    values = {"router": {"service": {"httpPort": 80, "grpcPort": 81}}}
    objects = rendered(values, *example("gateway"))
    direct, pooled = objects["HTTPRoute", "splitserve-http"]["spec"]["rules"]
    assert [match["path"]["value"] for match in direct["matches"]] == PUBLIC
    assert direct["backendRefs"] == [{"name": "splitserve", "port": 80}]
    assert direct["timeouts"] == pooled["timeouts"] == {"request": "0s"}
    (rule,) = objects["GRPCRoute", "splitserve-grpc"]["spec"]["rules"]
    assert rule["backendRefs"] == [{"name": "splitserve", "port": 81}]

    (backend,) = pooled["backendRefs"]
    pool, router = objects[backend["kind"], backend["name"]]["spec"], pods()["router"]
    assert pool["selector"] == {"matchLabels": router["metadata"]["labels"]}
    assert {"name": "http", "containerPort": pool["targetPorts"][0]["number"]} in container(router)[
        "ports"
    ]
    picker = {"name": "endpoint-picker", "port": {"number": 9002}, "failureMode": "FailOpen"}
    assert pool["endpointPickerRef"] == picker
