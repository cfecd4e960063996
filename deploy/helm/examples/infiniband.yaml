# InfiniBand, through the RDMA shared device plugin. KV blocks move by RDMA, from GPU to GPU.
# The cards must be NVIDIA's, from ConnectX-4 on. A pod asks for one device for each rank.
engine:
  require_rdma: true
workers:
  rdmaResource: rdma/rdma_shared_device_a  # as your plugin names it
  unlimitedMemlock: true
  shmSize: 4Gi
