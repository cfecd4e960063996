# No GPU. KV blocks move over TCP on the pod network. The requests fit kind or minikube with 4 cores
# and 8 GiB, even during a rollout.
engine:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  drain_timeout_s: 30
  kv_blocks: 1024
workers:
  gpus: 0
  resources:
    requests: {cpu: 400m, memory: 1280Mi}
    limits: {memory: 4Gi}  # and none on CPUs, so a worker uses every core that is free
  shmSize: 256Mi
  downloadSize: 1Gi
  env:
    UCX_TLS: tcp,self  # shared memory cannot cross pods
router:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
controller:
  resources:
    requests: {cpu: 100m, memory: 256Mi}
head:
  resources:
    requests: {cpu: 100m, memory: 512Mi}
rayStore:
  resources:
    requests: {cpu: 50m, memory: 64Mi}
redis:
  maxMemory: 64mb
  resources:
    requests: {cpu: 50m, memory: 96Mi}
