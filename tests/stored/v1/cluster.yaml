version: 1
model: model
served_model_name: tiny
dtype: float32
device: cpu
prefill: 1
decode: 1
kv-blocks: 32
kv_disk_path: blocks
kv_disk_size: 0.00001
record_trace: trace.jsonl
admin_token: sample-admin
tenants:
  search: {api_keys: [sample-key-1, sample-key-2], priority: high}
  batch: {api_keys: [sample-key-3], priority: low, tokens_per_s: 2000, cache_group: shared}
