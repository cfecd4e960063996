# docs/kubernetes.md is the manual. values.schema.json refuses any other key.
# `make reference` makes docs/reference/chart-values.md from the comments here: `##` starts a
# section, and the comment above a key describes it.

## Images

image:
  # `make images` pushes `<repository>-worker` and `<repository>-router`.
  repository: splitserve
  # If empty, it is the tag that `make images` last made in this checkout, or else the chart's
  # appVersion.
  tag: ""
  # The router image's digest, as `sha256:...`. It takes the place of the tag.
  routerDigest: ""
  # The worker image's digest. A group with its own `repository` or `tag` does not inherit it.
  workerDigest: ""
  # `Always`, `IfNotPresent` or `Never`.
  pullPolicy: IfNotPresent
  # The names of Secrets with a registry's credentials.
  pullSecrets: []

## Settings

# splitserve's settings, with the names in docs/reference/settings.md. Counts, addresses, secrets
# and canaries have values of their own instead. Quote a name that looks like a number.
engine:
  # A hub name, or a folder on the model cache as `/models/FOLDER`.
  model: Qwen/Qwen3-8B
  # Workers and routers have this long, and 20 s more, to end. Set it above your longest answer.
  drain_timeout_s: 120
  # `json` or `text`.
  log_format: json

## Workers

# What every worker pod has. A group (`prefill`, `decode`, `colocated`, `pools.NAME`,
# `canary.prefill`, `canary.decode`) may set any of these keys, an `image`, and under `engine` the
# settings that a worker reads. Maps are merged, and lists are replaced. The keys from
# `nodeSelector` on also apply under `router`, `controller`, `head`, `rayStore` and `redis`.
workers:
  # The disruption budget of all the workers but canaries: a number or a percentage. No group has
  # its own.
  maxUnavailable: 1
  # `auto` is one for each tensor-parallel rank, and 0 runs the ranks on the CPU. Any other number
  # must equal the tensor-parallel size.
  gpus: auto
  # The name under which the device plugin offers GPUs. A worker with a resource claim named `gpu`
  # or `gpus` asks the plugin for none. If that claim has another name, set this to `""`.
  gpuResource: nvidia.com/gpu
  # The resources of the whole pod. They do not grow with the ranks, and each rank is a process
  # that needs a core and memory of its own.
  resources:
    requests: {cpu: 4, memory: 32Gi}
  # The limit of `/dev/shm`, where NCCL keeps buffers between ranks. What is used counts as the
  # pod's memory. Raise it if NCCL cannot create a segment there.
  shmSize: 1Gi
  # The ephemeral storage that a pod requests for the model, if it downloads to its machine's disk.
  # Set it to the size of your weights. A disk tier there is added to it.
  downloadSize: 20Gi
  # The name under which the RDMA device plugin offers devices.
  rdmaResource: ""
  # How many of them a pod asks for. `auto` is one for each rank.
  rdmaDevices: auto
  # Lifts the limit on locked memory, for RDMA. It needs the capability `SYS_RESOURCE`.
  unlimitedMemlock: false
  # The pod's runtime class.
  runtimeClassName: ""
  # The labels that a machine must have.
  nodeSelector: {}
  # The pod's tolerations.
  tolerations: []
  # The pod's affinity.
  affinity: {}
  # The pod's priority class.
  priorityClassName: ""
  # The pod's annotations.
  podAnnotations: {}
  # More environment variables, as `name: text` or `name: {valueFrom: ...}`. No name may start
  # with `SPLITSERVE_`.
  env: {}
  # More volumes for the pod.
  volumes: []
  # Where the container mounts them.
  volumeMounts: []
  # Any `metadata` and `spec` of a pod, merged last over what the chart makes. A group's is merged
  # over this one. Maps merge, and `null` removes a key. `containers`, `initContainers`, `env` and
  # `volumes` merge by name, `volumeMounts` by path or else by name, and other lists are replaced.
  # The chart's container is named `worker`, `router`, `controller`, `head` or `redis`, and any
  # other name adds a sidecar.
  podTemplate: {}

prefill:
  # The number of prefill workers. For any of the three roles, `null` leaves the number to KEDA or
  # an HPA.
  replicas: 1
decode:
  # The number of decode workers.
  replicas: 1
colocated:
  # The number of workers that do both.
  replicas: 0
# The group of each of `engine.pools`, by the pool's name. Workers that differ in
# `engine.quantization` or `engine.kv_cache_dtype` share no blocks, so the chart refuses groups that
# do. Only a canary may differ from the rest.
pools: {}

## Canaries and rollouts

canary:
  # The part of the requests that canary workers get.
  share: 0
  # With `shadow` they get copies, whose answers are dropped.
  mode: serve
  # What differs in the canaries' image.
  image: {}
  # What differs in the canaries' settings.
  engine: {}
  # The group of prefill canaries. It inherits from `prefill`.
  prefill: {replicas: 0}
  # The group of decode canaries. It inherits from `decode`.
  decode: {replicas: 0}

rollout:
  # How many more pods than its count a group may have during a rollout: a number or a percentage.
  maxSurge: 1
  # How many fewer may be ready. With no spare GPU, set this to 1 and `maxSurge` to 0.
  maxUnavailable: 0
  # How long a new pod must be ready before the old one drains.
  minReadySeconds: 10
  # How long a pod may lack a machine before the status reports it, and the autoscaler gives it up.
  # Set it above the time to add one.
  podWaitSeconds: 300

## Routers

router:
  # The number of routers.
  replicas: 2
  # The resources of each router. It runs a process for each core of its CPU limit, or else of its
  # request, and at most one for each 768Mi of a memory limit. See `engine.api_server_count`.
  resources:
    requests: {cpu: 2, memory: 2Gi}
  # The ephemeral storage that a router requests for the tokenizer, if it downloads to its
  # machine's disk.
  downloadSize: 100Mi
  # The disruption budget: a number or a percentage.
  maxUnavailable: 1
  service:
    # `ClusterIP`, `NodePort` or `LoadBalancer`.
    type: ClusterIP
    # The Service's gRPC port.
    grpcPort: 50051
    # The Service's HTTP port.
    httpPort: 8000
    # The Service's annotations.
    annotations: {}
    # `SingleStack`, `PreferDualStack` or `RequireDualStack`. Routers listen on both families.
    ipFamilyPolicy: ""
    # `IPv4`, `IPv6` or both. If empty, it is the cluster's default.
    ipFamilies: []
  autoscaling:
    # Adds an HPA, which scales from `router.replicas` up.
    enabled: false
    # The most routers.
    maxReplicas: 8
    # The target, as a part of the CPU request.
    cpuPercent: 70

## Ingress and gateways

ingress:
  # Adds an Ingress for the HTTP API.
  enabled: false
  # Its class. If empty, it is the cluster's default.
  className: ""
  # Its host name. If empty, it serves any.
  host: ""
  # The path prefixes that it serves. `/` would add `/metrics`, which needs no key, and `/admin`.
  paths: [/v1, /tokenize, /detokenize]
  # Its `spec.tls`.
  tls: []
  # Its annotations. The chart adds ingress-nginx's for streaming. With another controller, turn off
  # buffering and raise the timeout here.
  annotations: {}

grpcIngress:
  # Adds an Ingress for the gRPC API.
  enabled: false
  # Its class. If empty, it is the cluster's default.
  className: ""
  # Its host name. If empty, it serves any.
  host: ""
  # Its `spec.tls`. Most controllers serve gRPC only over TLS.
  tls: []
  # Its annotations. The chart adds ingress-nginx's for gRPC and streaming.
  annotations: {}

httpRoute:
  # Adds a Gateway API route for the HTTP API. With `tls.existingSecret`, either route also needs a
  # BackendTLSPolicy.
  enabled: false
  # The Gateways that it belongs to.
  parentRefs: []
  # Its host names.
  hostnames: []
  # The path prefixes that it serves. `/` would add `/metrics`, which needs no key, and `/admin`.
  paths: [/v1, /tokenize, /detokenize]
  # Its timeouts. `0s` is none, because a gateway's default may cut off a long answer.
  timeouts: {request: 0s}
  # Its annotations.
  annotations: {}

grpcRoute:
  # Adds a Gateway API route for the gRPC API. It has no field for a timeout, so raise that in your
  # gateway's own policy.
  enabled: false
  # The Gateways that it belongs to.
  parentRefs: []
  # Its host names. On one listener, they must differ from those of `httpRoute`.
  hostnames: []
  # Its annotations.
  annotations: {}

inferencePool:
  # Adds an InferencePool of the routers. `httpRoute` then sends completions and chats through it.
  enabled: false
  # The Service of the endpoint picker, which you run.
  endpointPickerRef: {name: "", port: {number: 9002}, failureMode: FailOpen}

## The controller, Ray and Redis

# `IPv4` or `IPv6`: the family of the Services between the parts. It must be that of a pod's first
# address. If empty, it is the cluster's default.
podIpFamily: ""

controller:
  # The resources of the controller.
  resources:
    requests: {cpu: 250m, memory: 1Gi}

head:
  # Keeps Ray's state in `rayStore`. Without it, losing Ray's head ends every worker.
  faultTolerance: true
  # The resources of Ray's head.
  resources:
    requests: {cpu: 500m, memory: 2Gi}

# The persistent Redis that holds Ray's state.
rayStore:
  # Your own, as `host:port` or `rediss://host:port`. If empty, the chart runs one on a volume.
  address: ""
  # A Secret with the `password` of your own. If empty, no password is sent to it.
  passwordSecret: ""
  # The size of the bundled one's volume.
  size: 1Gi
  # That volume's storage class. If empty, it is the cluster's default.
  storageClassName: ""
  # The resources of the bundled one.
  resources:
    requests: {cpu: 100m, memory: 256Mi}

# The Redis that holds the prefix directory. It may be flushed at any time.
redis:
  # A Secret with the `url` of your own, password included: a server, Sentinels or a Redis Cluster,
  # written as for `redis_url`. If empty, the chart runs one in memory.
  urlSecret: ""
  # The image of both bundled Redis servers.
  image: redis:8.2-alpine
  # The bundled one's limit on memory. Stored responses take at most half of it.
  maxMemory: 512mb
  # The resources of the bundled one.
  resources:
    requests: {cpu: 500m, memory: 768Mi}

## Security

auth:
  # If false, anyone who reaches the routers may generate.
  enabled: true
  # A Secret with `admin-token`, and with `api-key` or `tenants` (as YAML) or both. If empty, one is
  # generated under the Service's name.
  existingSecret: ""
  # A Secret with `cluster-secret`, `ray-token` and `redis-password`, made of letters and digits. If
  # empty, one is generated.
  internalSecret: ""

tls:
  # A Secret with `tls.crt` and `tls.key`, for the routers' HTTP and gRPC. If empty, they use plain
  # text.
  existingSecret: ""
  # A Secret with those and `ca.crt`, for mutual TLS between the parts. If empty, they use plain
  # text and the cluster's secret.
  clusterSecret: ""

networkPolicy:
  # Lets only the release's own parts reach Ray, Redis, the controller and the workers.
  enabled: true
  # More peers that may, as in a NetworkPolicy's `from`. Pods with `hostNetwork` need an `ipBlock`
  # of the machines' addresses here. They reach Ray's store only if the head has `hostNetwork`.
  extraPeers: []

# The security context of every pod. The default meets the `restricted` Pod Security level.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

## Models

hub:
  # A Secret with the `token` that a gated model needs. If empty, only ungated models download.
  tokenSecret: ""

# One volume at `/models` for routers and workers. Without it, each pod downloads at each start.
modelCache:
  # Makes a claim for the volume.
  enabled: false
  # A claim of your own instead, which may hold your own weights.
  existingClaim: ""
  # Mounts your claim read-only. Nothing is downloaded, so a hub name must already be in its `hub`
  # folder.
  readOnly: false
  # The size of the new claim.
  size: 100Gi
  # Its storage class. If empty, it is the cluster's default.
  storageClassName: ""
  # It must be `ReadWriteMany` for more than one machine.
  accessModes: [ReadWriteMany]
  # Adds a Job that fills the volume while the workers still wait for their machines.
  download: false
  # Merged over that Job's pod, whose container is `download`. It has the routers' other values.
  podTemplate: {}

## Monitoring

# The monitor and the alerts need the Prometheus operator. docs/runbook.md explains each alert.
monitoring:
  # Labels on the monitor and the alerts, for your Prometheus's selectors.
  labels: {}
  objectives:
    # The share of requests that must keep the SLOs.
    goodput: 0.9
    # The TTFT to alert on, where `engine.ttft_slo_ms` is unset.
    ttftMs: 2000
    # The TPOT to alert on, where `engine.tpot_slo_ms` is unset.
    tpotMs: 100
  serviceMonitor:
    # Adds a ServiceMonitor for the routers.
    enabled: false
    # The time between scrapes.
    interval: 15s
    # The operator's TLS settings. They are needed with `tls.existingSecret`.
    tlsConfig: {}
  alerts:
    # Adds the alert rules.
    enabled: false
    # Where your team reads the runbook. Each alert links to it.
    runbookUrl: docs/runbook.md
    # The names of alerts to leave out.
    disabled: []
  dashboard:
    # Adds a ConfigMap with the Grafana dashboard.
    enabled: false
    # The labels that Grafana's sidecar looks for.
    labels:
      grafana_dashboard: "1"

## Other objects

test:
  # Merged over the pod of `helm test`, whose container is `test`.
  podTemplate: {}

# More objects to install with the release, each a map or a text. They are rendered as templates, so
# they can use `{{ .Release.Name }}`.
extraObjects: []
