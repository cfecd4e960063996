# RoCE v2 on a second network, through Multus and the SR-IOV device plugin. KV blocks move by RDMA.
# The cards must be NVIDIA's, from ConnectX-4 on. A pod asks for one device for each rank.
engine:
  require_rdma: true
workers:
  rdmaResource: nvidia.com/roce  # as your plugin names it
  unlimitedMemlock: true
  shmSize: 4Gi
  podAnnotations:
    # Your NetworkAttachmentDefinition, once for each device: `roce,roce` for two ranks.
    k8s.v1.cni.cncf.io/networks: roce
  env:
    UCX_IB_TRAFFIC_CLASS: "106"  # DSCP 26 with ECN; use the lossless class of your switches
    UCX_IB_ROCE_REACHABILITY_MODE: all  # pods on different machines may be in different subnets
