# Serves HTTP and gRPC through a Gateway of your own. /metrics and /admin stay inside the cluster.
httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]
grpcRoute:  # raise your gateway's own timeout for it, or a long answer may be cut off
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [grpc.llm.example.com]
# Optional. It needs the Gateway API Inference Extension, and an endpoint picker for this pool.
inferencePool:
  enabled: true
  endpointPickerRef: {name: endpoint-picker}
