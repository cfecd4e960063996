"""vLLM's flags, and what becomes of each. Those that are also our settings need no entry.

Names have underscores and no dashes before them. A dot leads to a key of a flag's JSON.
"""

from typing import NamedTuple


class Refusal(NamedTuple):
    advice: str
    harmless: tuple[str, ...] = ()  # values, beside false, that ask for what is done anyway


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _refuse(names: str, advice: str, harmless: str = "") -> dict[str, Refusal]:
    return dict.fromkeys(_names(names), Refusal(advice, _names(harmless)))


SHORT = {
    "tp": "tensor_parallel_size",
    "pp": "pipeline_parallel_size",
    "dp": "data_parallel_size",
    "ep": "enable_expert_parallel",
    "dcp": "decode_context_parallel_size",
    "pcp": "prefill_context_parallel_size",
    "dpl": "data_parallel_size_local",
    "dpn": "data_parallel_rank",
    "dpr": "data_parallel_start_rank",
    "dpa": "data_parallel_address",
    "dpp": "data_parallel_rpc_port",
    "dpb": "data_parallel_backend",
    "dph": "data_parallel_hybrid_lb",
    "dpe": "data_parallel_external_lb",
    "asc": "api_server_count",
    "sc": "speculative_config",
    "cc": "compilation_config",
    "ac": "attention_config",
    "q": "quantization",
    "n": "nnodes",
    "r": "node_rank",
    "O": "optimization_level",
}

RENAMED = {
    "port": "http_port",
    "num_gpu_blocks_override": "kv_blocks",
    "max_num_queued_reqs": "max_queued_requests",
    "shutdown_timeout": "drain_timeout_s",
    "speculative_config.method": "spec_method",
    "speculative_config.model": "spec_model",
    "speculative_config.num_speculative_tokens": "spec_tokens",
    "speculative_model": "spec_model",
    "num_speculative_tokens": "spec_tokens",
    "structured_outputs_config.reasoning_parser": "reasoning_parser",
}

# By setting, vLLM's names for its values. None leaves it unset.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"half": "float16", "float": "float32"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},
    "max_model_len": {"auto": None, "-1": None},
    "quantization": {"none": "none"},
    "model_impl": {"vllm": "auto"},
    "drain_timeout_s": {"0": "1"},
    "spec_method": {"ngram_gpu": "ngram"},
}
SIZES = ("max_model_len", "max_num_batched_tokens", "max_queued_requests")  # which take k, K, m, M
# Values of --quantization that name a checkpoint's format, which the checkpoint says itself.
STORED_FORMATS = _names("""
    fp8 awq awq_marlin auto_awq gptq gptq_marlin auto_gptq moe_wna16 compressed-tensors modelopt
    modelopt_fp4 modelopt_mixed mxfp4
""")
VARIABLES = {"hf_token": "HF_TOKEN", "download_dir": "HF_HUB_CACHE"}  # that the hub's client reads
OPENED = ("speculative_config", "structured_outputs_config")  # each key counts as a flag
# What `translation` reads together with other flags.
COMBINED = ("data_parallel_size", "enable_expert_parallel", "tokenizer", "tokenizer_revision")

ALWAYS_ON = _names("""
    enable_prefix_caching enable_chunked_prefill enable_auto_tool_choice enable_reasoning
    enable_prompt_tokens_details enable_request_id_headers language_model_only
""")

# These tune vLLM's own kernels, processes and logs, and change nothing for a client.
IDLE_SWITCHES = _names("""
    enforce_eager trust_remote_code async_scheduling disable_custom_all_reduce disable_cascade_attn
    disable_hybrid_kv_cache_manager enable_flashinfer_autotune calculate_kv_scales enable_dbo
    enable_eplb enable_ep_weight_filter numa_bind use_tqdm_on_load kv_sharing_fast_prefill
    use_v2_block_manager disable_async_output_proc disable_frontend_multiprocessing monokernel
    scheduler_reserve_full_isl allow_deprecated_quantization enable_cumem_allocator use_fp64_gumbel
    enable_mamba_cache_stochastic_rounding enable_mamba_shared_prefix_checkpoint use_replayssm
    disable_nccl_for_dp_synchronization enable_batch_sharded_sampling fail_on_environ_validation
    disable_log_requests enable_log_requests enable_log_outputs enable_log_deltas disable_log_stats
    disable_uvicorn_access_log log_error_stack aggregate_engine_logging disable_fastapi_docs
    enable_offline_docs enable_server_load_tracking kv_cache_metrics cudagraph_metrics
    enable_mfu_metrics enable_logging_iteration_details enable_layerwise_nvtx_tracing
    skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input interleave_mm_strings
""")
IDLE_OPTIONS = _names("""
    seed swap_space optimization_level performance_mode compilation_config attention_config
    kernel_config mamba_config additional_config eplb_config max_cudagraph_capture_size
    max_seq_len_to_capture attention_backend moe_backend linear_backend all2all_backend
    mamba_backend gdn_prefill_backend kda_prefill_backend kda_decode_backend kv_offloading_backend
    guided_decoding_backend distributed_executor_backend distributed_timeout_seconds
    expert_placement_strategy renderer_num_workers tokenizer_pool_size
    max_parallel_loading_workers safetensors_load_strategy model_loader_extra_config code_revision
    stream_interval scheduling_policy preemption_mode num_scheduler_steps watermark
    max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold
    prefix_caching_hash_algo prefix_cache_retention_interval prefix_match_unit mamba_cache_mode
    mamba_cache_dtype mamba_ssm_cache_dtype mamba_block_size mamba_cache_philox_rounds
    uvicorn_log_level log_level log_config_file logging_config max_log_len
    disable_access_log_for_endpoints show_hidden_metrics_for_version kv_cache_metrics_sample
    mm_encoder_tp_mode mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type
    mm_processor_kwargs mm_shm_cache_max_object_size_mb media_io_kwargs video_pruning_rate
    ngram_prompt_lookup_max ngram_prompt_lookup_min speculative_draft_tensor_parallel_size
""")
IDLE_LISTS = _names("""
    cudagraph_capture_sizes cuda_graph_sizes ignore_patterns collect_detailed_traces
    numa_bind_nodes numa_bind_cpus
""")
IDLE_KEYS = tuple(
    f"{flag}.{key}"
    for flag, keys in {
        "speculative_config": """
            prompt_lookup_max prompt_lookup_min draft_tensor_parallel_size max_model_len
            enforce_eager quantization moe_backend attention_backend disable_padded_drafter_batch
            disable_by_batch_size use_local_argmax_reduction draft_sample_method
            rejection_sample_method
        """,
        "structured_outputs_config": "backend disable_fallback disable_any_whitespace",
    }.items()
    for key in _names(keys)
)

_RANKS = "split a model with -tp, or add workers with --colocated"
_MACHINES = "for workers on several machines, run one command with --ray-address, or use the chart"
_TEXT_ONLY = "only text is served; remove it"
_GENERATES = "only models that generate text are served"
_PROXY = "put a proxy in front of the router"
_OWN_FILES = "serve a folder with config.json, tokenizer.json and safetensors weights; remove it"
_SAMPLING = "set sampling in each request, or edit generation_config.json in a copy of the model"
REFUSED = {
    **_refuse(
        "pipeline_parallel_size decode_context_parallel_size prefill_context_parallel_size",
        _RANKS,
        "1",
    ),
    **_refuse("enable_elastic_ep", "use --autoscale, or `splitserve scale`"),
    **_refuse(
        """master_addr master_port headless data_parallel_size_local
        data_parallel_rank data_parallel_start_rank data_parallel_address data_parallel_rpc_port
        data_parallel_backend data_parallel_hybrid_lb data_parallel_external_lb""",
        _MACHINES,
    ),
    **_refuse("nnodes", _MACHINES, "1"),
    **_refuse("node_rank", _MACHINES, "0"),
    **_refuse("device_ids", "set CUDA_VISIBLE_DEVICES"),
    **_refuse(
        "kv_transfer_config",
        "run both sides with --prefill N --decode N, or offload KV with --kv-offloading-size",
    ),
    **_refuse("kv_events_config", "the router finds cached prefixes itself; remove it"),
    **_refuse(
        "kv_cache_memory_bytes kv_cache_memory", "use --kv-blocks or --gpu-memory-utilization"
    ),
    **_refuse("kv_cache_dtype_skip_layers", "--kv-cache-dtype holds for every layer; remove it"),
    **_refuse("max_num_queued_tokens", "use --max-queued-requests or --ttft-slo-ms"),
    **_refuse(
        "cpu_offload_gb cpu_offload_params offload_backend offload_group_size",
        "weights stay on the device; use -tp, or a quantised checkpoint",
        "0 0.0",
    ),
    **_refuse("quantization_config", "use a quantised checkpoint, or --quantization int8"),
    **_refuse(
        """enable_lora lora_modules max_loras max_lora_rank max_cpu_loras lora_dtype
        fully_sharded_loras lora_target_modules""",
        "merge the adapter into the weights, and serve that folder",
    ),
    **_refuse(
        "hf_overrides hf_config_path rope_scaling rope_theta disable_sliding_window",
        "edit config.json in a copy of the model",
    ),
    **_refuse("generation_config override_generation_config", _SAMPLING, "auto"),
    **_refuse("tokenizer_mode config_format", _OWN_FILES, "auto hf slow"),
    **_refuse(
        "load_format",
        _OWN_FILES,
        "auto hf safetensors fastsafetensors instanttensor runai_streamer",
    ),
    **_refuse("skip_tokenizer_init tokens_only", "remove it; a prompt may be a list of token ids"),
    **_refuse("runner task convert pooler_config", _GENERATES, "auto generate none"),
    **_refuse(
        """limit_mm_per_prompt allowed_local_media_path allowed_media_domains enable_mm_embeds
        enable_prompt_embeds mm_encoder_only ec_transfer_config""",
        _TEXT_ONLY,
    ),
    **_refuse("max_logprobs", "a request may ask for 20 at most", " ".join(map(str, range(21)))),
    **_refuse("logprobs_mode", "logprobs are the model's own; remove it", "raw_logprobs"),
    **_refuse("return_tokens_as_token_ids", "send return_token_ids in each request"),
    **_refuse("enable_force_include_usage", "send stream_options.include_usage in each request"),
    **_refuse("enable_tokenizer_info_endpoint", "use `splitserve inspect` and /tokenize"),
    **_refuse("response_role", "replies are the assistant's; remove it", "assistant"),
    **_refuse("chat_template_content_format", "templates get text; remove it", "auto string"),
    **_refuse("trust_request_chat_template", "use --chat-template"),
    **_refuse("exclude_tools_when_tool_choice_none", "leave tools out of those requests"),
    **_refuse("tool_parser_plugin", "choose a built-in --tool-call-parser, or remove both"),
    **_refuse(
        "reasoning_parser_plugin reasoning_config",
        "choose a built-in --reasoning-parser, or remove both",
    ),
    **_refuse("tool_server", "run the tools in the client"),
    **_refuse(
        "logits_processors",
        "use logit_bias, bad_words, allowed_token_ids or structured_outputs in each request",
    ),
    **_refuse(
        "worker_cls worker_extension_cls scheduler_cls io_processor_plugin",
        "vLLM's plug-ins do not run here; remove it",
        "auto",
    ),
    **_refuse(
        "enable_sleep_mode weight_transfer_config", "start the server again to change its weights"
    ),
    **_refuse("profiler_config", "use `splitserve profile` or `splitserve top`"),
    **_refuse("speculative_config.revision", "download that revision, and name its folder"),
    **_refuse("speculative_config.parallel_drafting", "use an EAGLE-3 head that drafts in turn"),
    **_refuse("grpc", "splitserve's own gRPC API is always on --grpc-port; remove it"),
    **_refuse("uds", "use --host and --port"),
    **_refuse("root_path middleware allow_credentials ssl_ciphers", _PROXY),
    **_refuse("allowed_methods allowed_headers", _PROXY, '["*"] *'),
    **_refuse("ssl_ca_certs ssl_cert_reqs", f"for client certificates, {_PROXY}", "0"),
    **_refuse("enable_ssl_refresh", "start the router again when its certificate changes"),
}
