# KEDA scales the decode workers on their open requests. Prometheus must scrape the routers, so also
# set monitoring.serviceMonitor.enabled.
decode:
  replicas: null  # so that neither Helm nor the controller sets it
extraObjects:
  - apiVersion: keda.sh/v1alpha1
    kind: ScaledObject
    metadata:
      name: "{{ .Release.Name }}-decode"
    spec:
      scaleTargetRef:
        name: "{{ .Release.Name }}-decode"
      minReplicaCount: 1  # with none, no request would be counted
      maxReplicaCount: 8
      advanced:
        horizontalPodAutoscalerConfig:
          behavior:
            scaleDown: {stabilizationWindowSeconds: 600}  # a worker takes minutes to start
      triggers:
        - type: prometheus
          metadata:
            serverAddress: http://prometheus-operated.monitoring.svc:9090
            threshold: "48"  # requests for each worker
            # Every router reports every worker, hence the max. If the namespace has several
            # releases, also match the label `service`.
            query: |
              sum(max by (worker) (
                splitserve_worker_running_requests{role="decode", namespace="{{ .Release.Namespace }}"}
                + splitserve_worker_waiting_requests{role="decode", namespace="{{ .Release.Namespace }}"}
              ))
