# Kubernetes's own fields, through `podTemplate`. Each piece stands alone, so take what you need.
engine:
  model: /models/Qwen3-8B
modelCache:
  existingClaim: weights
  readOnly: true
workers:
  env:
    NODE_NAME: {valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
  podTemplate:
    metadata:
      labels: {team: search}
    spec:
      schedulerName: gpu-scheduler
      serviceAccountName: model-servers
      # Dynamic resource allocation. With a claim named `gpu`, the device plugin is not asked.
      resourceClaims: [{name: gpu, resourceClaimTemplateName: one-gpu}]
      initContainers:
        - name: await-weights
          image: busybox:1.37
          command: [sh, -c, "until test -e /models/Qwen3-8B/config.json; do sleep 5; done"]
          volumeMounts: [{name: models, mountPath: /models, readOnly: true}]
      containers:
        - name: worker  # the chart's own
          envFrom: [{configMapRef: {name: proxy, optional: true}}]
          resources:
            claims: [{name: gpu}]
        - name: telemetry  # a sidecar
          image: otel/opentelemetry-collector:0.135.0
decode:
  podTemplate:  # merged over that of `workers`
    spec:
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {splitserve/group: decode}
extraObjects:
  - apiVersion: v1
    kind: ServiceAccount
    metadata: {name: model-servers}
  - apiVersion: resource.k8s.io/v1  # Kubernetes 1.34
    kind: ResourceClaimTemplate
    metadata: {name: one-gpu}
    spec:
      spec:
        devices:
          requests: [{name: gpu, exactly: {deviceClassName: gpu.nvidia.com}}]
