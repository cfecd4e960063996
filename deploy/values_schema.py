"""The chart's files that follow from the typed configuration. `make reference` writes them."""

import json
from collections.abc import Iterable
from typing import Any

from splitserve.config import WORKER_SETTINGS, Config

Schema = dict[str, Any]
# The chart sets these itself, from its other values.
_OWN = {
    *("prefill", "decode", "colocated", "host", "grpc_port", "http_port", "redis_url"),
    *("ray_address", "ray_cluster", "controller_address", "worker_addresses", "config_version"),
    *("canary", "canary_share", "canary_mode", "api_key", "tenants", "admin_token"),
    *("allow_unauthenticated", "ssl_certfile", "ssl_keyfile", "cluster_secret"),
    *("cluster_certfile", "cluster_keyfile", "cluster_ca_certs"),
}
# A group has one size, so the chart gives it its role's as `tensor_parallel_size`.
_GROUP_SETTINGS = WORKER_SETTINGS - {"prefill_tensor_parallel_size", "decode_tensor_parallel_size"}
_PROSE = ("title", "description", "default", "traits")
_TEXT, _SWITCH, _OBJECT = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
_NAME = _TEXT | {"minLength": 1}
_QUANTITY = {"type": ["string", "number"], "pattern": r"^\d+(\.\d+)?([mk]|Ki|[MGTPE]i?|e\d+)?$"}
_PODS = {"type": ["integer", "string"], "minimum": 0, "pattern": r"^\d+%$"}
_DIGEST = _TEXT | {"pattern": "^(sha256:[0-9a-f]{64})?$"}
# `helm --set` gives a decimal as text.
_DECIMAL = {"type": ["number", "string"], "pattern": r"^\d+\.\d+$"}
_SHARE = _DECIMAL | {"minimum": 0, "maximum": 1, "pattern": r"^(0\.\d+|1\.0+)$"}
_AMOUNT = _DECIMAL | {"exclusiveMinimum": 0}


def _only(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _map(values: Schema) -> Schema:
    return {"type": "object", "additionalProperties": values}


def _list(items: Schema) -> Schema:
    return {"type": "array", "items": items}


def _whole(least: int, most: int = 10_000) -> Schema:
    return {"type": "integer", "minimum": least, "maximum": most}


def _one_of(*choices: str) -> Schema:
    return {"enum": list(choices)}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


def _plain(schema: Schema) -> Schema:
    """Without prose, and with an optional value as its own type, for errors of one line."""
    schema = {k: v for k, v in schema.items() if k not in _PROSE}
    if schema.get("type") == "number":
        schema |= _DECIMAL | ({"pattern": _SHARE["pattern"]} if schema.get("maximum") == 1 else {})
    if options := schema.pop("anyOf", None):
        (kind,) = (_plain(option) for option in options if option != {"type": "null"})
        types = kind["type"] if isinstance(kind["type"], list) else [kind["type"]]
        schema |= kind | {"type": [*types, "null"]}
        if "enum" in schema:
            schema["enum"] = [*schema["enum"], None]
    if "properties" in schema:
        schema["properties"] = {k: _plain(v) for k, v in schema["properties"].items()}
    if "patternProperties" in schema:
        schema["additionalProperties"] = False
    return schema


def _auto_or(least: int) -> Schema:
    return {"type": ["integer", "string"], "minimum": least, "pattern": "^auto$"}


def _pod_template() -> Schema:
    """Only what the chart's merge relies on. The API server checks the rest."""
    item: Schema = {"type": "object", "required": ["name"], "properties": {"name": _NAME}}
    named = _list(item)
    container = item | {"properties": {"name": _NAME, "env": named, "volumeMounts": named}}
    lists = {"containers": _list(container), "initContainers": _list(container), "volumes": named}
    texts = _map({"type": ["string", "null"]})
    return _only(
        metadata=_only(labels=texts, annotations=texts),
        spec={"type": "object", "properties": lists | {"hostNetwork": _SWITCH}},
    )


def _routes() -> dict[str, Schema]:
    paths = _list(_TEXT | {"pattern": "^/"}) | {"minItems": 1}
    common = {"enabled": _SWITCH, "annotations": _ref("texts")}
    ingress = common | {"className": _TEXT, "host": _TEXT, "tls": _ref("objects")}
    route = common | {"parentRefs": _ref("objects"), "hostnames": _list(_NAME)}
    return {
        "ingress": _only(**ingress, paths=paths),
        "grpcIngress": _only(**ingress),
        "httpRoute": _only(**route, paths=paths, timeouts=_ref("texts")),
        "grpcRoute": _only(**route),
        "inferencePool": _only(enabled=_SWITCH, endpointPickerRef=_OBJECT),
    }


def values_schema() -> Schema:
    typed = Config.model_json_schema()
    settings = _plain(typed)["properties"]
    settings["block_size"] = {"enum": [2**power for power in range(9)]}

    def engine(names: Iterable[str]) -> Schema:
        return _only(**{name: settings[name] for name in sorted(set(names) - _OWN)})

    image: Schema = {"repository": _NAME, "tag": _TEXT, "workerDigest": _DIGEST}
    image["pullPolicy"] = _one_of("Always", "IfNotPresent", "Never")
    variable = _only(valueFrom=_OBJECT) | {"type": ["string", "object"], "required": ["valueFrom"]}
    definitions = {
        "Pool": _plain(typed["$defs"]["Pool"]),
        "resources": _only(requests=_map(_QUANTITY), limits=_map(_QUANTITY), claims=_list(_OBJECT)),
        # No booleans, or YAML would turn UCX's `n` into false.
        "env": _map(variable) | {"propertyNames": {"not": {"pattern": "^SPLITSERVE_"}}},
        "texts": _map(_TEXT),
        "objects": _list(_OBJECT),
        "podTemplate": _pod_template(),
        "workerEngine": engine(_GROUP_SETTINGS),
        "workerImage": _only(**image),
    }
    pod: Schema = {"resources": _ref("resources"), "env": _ref("env"), "affinity": _OBJECT}
    pod |= dict.fromkeys(("nodeSelector", "podAnnotations"), _ref("texts"))
    pod |= dict.fromkeys(("tolerations", "volumes", "volumeMounts"), _ref("objects"))
    pod |= {"priorityClassName": _TEXT, "podTemplate": _ref("podTemplate")}
    revision = {"engine": _ref("workerEngine"), "image": _ref("workerImage")}
    worker = pod | revision | {"gpus": _auto_or(0), "gpuResource": _TEXT}
    worker |= {"shmSize": _QUANTITY, "downloadSize": _QUANTITY, "runtimeClassName": _TEXT}
    worker |= {"rdmaResource": _TEXT, "rdmaDevices": _auto_or(1), "unlimitedMemlock": _SWITCH}
    definitions["group"] = _only(**worker, replicas=_whole(0) | {"type": ["integer", "null"]})
    group, port = _ref("group"), _whole(1, 65_535)
    storage: Schema = {"size": _QUANTITY, "storageClassName": _TEXT}
    values = _only(
        image=_only(**image, routerDigest=_DIGEST, pullSecrets=_list(_NAME)),
        engine=engine(settings) | {"required": ["model"]},
        workers=_only(**worker, maxUnavailable=_PODS),
        prefill=group,
        decode=group,
        colocated=group,
        pools=_map(_only(**worker)),
        canary=_only(
            share=_SHARE, mode=settings["canary_mode"], prefill=group, decode=group, **revision
        ),
        rollout=_only(
            maxSurge=_PODS,
            maxUnavailable=_PODS,
            minReadySeconds=_whole(0),
            podWaitSeconds=_whole(1, 86_400),
        ),
        router=_only(
            replicas=_whole(1),
            maxUnavailable=_PODS,
            downloadSize=_QUANTITY,
            service=_only(
                type=_one_of("ClusterIP", "NodePort", "LoadBalancer"),
                grpcPort=port,
                httpPort=port,
                annotations=_ref("texts"),
                ipFamilyPolicy=_one_of("", "SingleStack", "PreferDualStack", "RequireDualStack"),
                ipFamilies=_list(_one_of("IPv4", "IPv6")) | {"uniqueItems": True},
            ),
            autoscaling=_only(enabled=_SWITCH, maxReplicas=_whole(1), cpuPercent=_whole(1)),
            **pod,
        ),
        **_routes(),
        podIpFamily=_one_of("", "IPv4", "IPv6"),
        controller=_only(**pod),
        head=_only(faultTolerance=_SWITCH, **pod),
        rayStore=_only(address=_TEXT, passwordSecret=_TEXT, **storage, **pod),
        redis=_only(
            urlSecret=_TEXT, image=_NAME, maxMemory=_TEXT | {"pattern": r"^\d+[kmg]b$"}, **pod
        ),
        auth=_only(enabled=_SWITCH, existingSecret=_TEXT, internalSecret=_TEXT),
        tls=_only(existingSecret=_TEXT, clusterSecret=_TEXT),
        hub=_only(tokenSecret=_TEXT),
        modelCache=_only(
            enabled=_SWITCH,
            existingClaim=_TEXT,
            accessModes=_list(_one_of("ReadWriteMany", "ReadWriteOnce")),
            download=_SWITCH,
            readOnly=_SWITCH,
            podTemplate=_ref("podTemplate"),
            **storage,
        ),
        networkPolicy=_only(enabled=_SWITCH, extraPeers=_ref("objects")),
        test=_only(podTemplate=_ref("podTemplate")),
        extraObjects=_list({"type": ["object", "string"]}),
        podSecurityContext=_OBJECT,
        monitoring=_only(
            labels=_ref("texts"),
            objectives=_only(goodput=_SHARE, ttftMs=_AMOUNT, tpotMs=_AMOUNT),
            serviceMonitor=_only(
                enabled=_SWITCH, interval=_TEXT | {"pattern": r"^\d+[sm]$"}, tlsConfig=_OBJECT
            ),
            alerts=_only(enabled=_SWITCH, runbookUrl=_NAME, disabled=_list(_NAME)),
            dashboard=_only(enabled=_SWITCH, labels=_ref("texts")),
        ),
    )
    values["properties"]["global"] = _OBJECT  # Helm adds it to a subchart's values
    return values | {"$defs": definitions}


def generated_files() -> dict[str, str]:
    return {
        "values.schema.json": json.dumps(values_schema(), indent=1) + "\n",
        "worker-settings.txt": "".join(f"{name}\n" for name in sorted(_GROUP_SETTINGS - _OWN)),
    }
