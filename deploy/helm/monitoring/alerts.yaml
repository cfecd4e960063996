# templates/monitoring.yaml fills in the objectives, confines each metric to the release, and makes
# the <...> of a summary a Prometheus template. Each alert has a heading in docs/runbook.md.
#
# Routers count their own requests, which are summed. They all repeat the workers' series, so those
# first go through `max by (worker)`.
#
# Shadow copies fill their canaries until they are shed, which harms no request.
{{- $no_shadows := ternary ` unless on (worker) splitserve_worker_info{track="canary"}` "" (eq .canary_mode "shadow") }}

SplitserveDown:
  severity: critical
  for: 2m
  summary: No router that Prometheus can reach has a stable worker ready.
  expr: absent(splitserve_worker_info{state="ready",track="stable"} == 1)

# `or` joins counters that may not exist yet. The percentiles cover what the routers' verdicts do
# not: an SLO that they were not given, and clients that leave after a late first token. Rejections
# are the clients' fault, until they are most requests. A 404 without a key is a scanner's.
SplitserveGoodputLow:
  severity: critical
  for: 5m
  summary: >-
    Under {{ mulf .goodput 100 }}% of requests are served within {{ .ttft_s }} s to the first token
    and {{ .tpot_s }} s for each later one.
  expr: |
    {{- $lost := `increase(splitserve_requests_total{outcome="failed"}[5m]) or increase(splitserve_refusals_total{cause="queue"}[5m]) or increase(splitserve_refusals_total{cause="unavailable"}[5m])` }}
    (
      sum(increase(splitserve_slo_missed_requests_total[5m]) or {{ $lost }})
      / (sum(increase(splitserve_slo_requests_total[5m]) or {{ $lost }}) >= 10)
      > {{ subf 1 .goodput }}
    )
    {{- range $latency, $slo_s := dict "ttft" .ttft_s "tpot" .tpot_s }}
    or (
      histogram_quantile({{ $.goodput }}, sum by (le) (rate(splitserve_{{ $latency }}_seconds_bucket[5m]))) > {{ $slo_s }}
      and sum(increase(splitserve_{{ $latency }}_seconds_count[5m])) >= 10
    )
    {{- end }}
    {{- $rejected := `(increase(splitserve_rejections_total[5m]) unless increase(splitserve_rejections_total{tenant="-",status="404"}[5m]))` }}
    or (
      (sum{{ $rejected }} >= 30)
      / sum({{ $rejected }} or increase(splitserve_slo_requests_total[5m]))
      > 0.5
    )

# By Little's law, a request waits for the queue's length over the rate of first tokens.
SplitserveQueueGrowing:
  severity: warning
  for: 5m
  summary: >-
    <$value | humanize> requests wait, which is more than start in {{ .ttft_s }} s, and the queue is
    not draining.
  expr: |
    {{- $waiting := printf "sum(max by (worker) (avg_over_time(splitserve_worker_waiting_requests[2m]))%s)" $no_shadows }}
    {{ $waiting }} >= 1
    unless {{ $waiting }} <= {{ .ttft_s }} * sum(rate(splitserve_ttft_seconds_count[2m]))
    unless {{ $waiting }} < 0.9 * {{ replace "[2m]" "[2m] offset 3m" $waiting }}

SplitservePoolFull:
  severity: warning
  for: 10m
  summary: Requests hold <$value | humanizePercentage> of the KV blocks of <$labels.worker>.
  expr: |
    max by (worker) (
      sum without (state) (avg_over_time(splitserve_worker_kv_blocks{state="in_use"}[2m]))
      / sum without (state) (avg_over_time(splitserve_worker_kv_blocks[2m]))
    ) > 0.9{{ $no_shadows }}

# A preempted stream stalls, so the limit is the share of requests that may miss the SLOs.
SplitservePreemptionStorm:
  severity: warning
  for: 5m
  summary: There are <$value | humanize> preemptions for each request.
  expr: |
    (sum(max by (worker, tenant) (increase(splitserve_worker_preemptions_total[5m])){{ $no_shadows }}) >= 10)
    / sum(increase(splitserve_slo_requests_total[5m]))
    > {{ subf 1 .goodput }}

SplitserveHitRateFell:
  severity: warning
  for: 10m
  summary: The hit rate has fallen by <$value | humanizePercentage> of all prompt tokens.
  expr: |
    sum(increase(splitserve_cached_tokens_total[6h] offset 10m))
      / sum(increase(splitserve_prompt_tokens_total[6h] offset 10m))
    - sum(increase(splitserve_cached_tokens_total[10m]))
      / sum(increase(splitserve_prompt_tokens_total[10m]))
    > 0.2
    and sum(increase(splitserve_slo_requests_total[10m])) >= 100
    and sum(increase(splitserve_slo_requests_total[6h] offset 10m)) >= 100

SplitserveAcceptanceLow:
  severity: info
  for: 15m
  summary: >-
    Only <$value | humanizePercentage> of drafts are kept, and a token takes over
    {{ divf .tpot_s 2 }} s.
  expr: |
    sum(max by (worker) (increase(splitserve_worker_accepted_draft_tokens_sum[10m])))
    / (sum(max by (worker) (increase(splitserve_worker_draft_tokens_total[10m]))) >= 1000)
    < 0.3
    and sum(rate(splitserve_tpot_seconds_sum[10m])) / sum(rate(splitserve_tpot_seconds_count[10m]))
    > {{ divf .tpot_s 2 }}

SplitserveTransportDegraded:
  severity: warning
  for: 5m
  summary: "KV blocks reach <$labels.worker> badly: <$labels.cause>."
  expr: |
    {{- $pulls := "max by (worker) (increase(splitserve_worker_transfers_total[5m]))" }}
    {{- $failures := "max by (worker) (increase(splitserve_worker_transfer_failures_total[5m]))" }}
    label_replace(
      ({{ $failures }} >= 3)
      / ({{ $failures }} + {{ $pulls }})
      > {{ subf 1 .goodput }},
      "cause", "failures", "", "")
    or label_replace(
      max by (worker) (increase(splitserve_worker_transfer_seconds_total[5m]))
      / ({{ $pulls }} >= 3)
      > {{ divf .ttft_s 4 }},
      "cause", "slow", "", "")
    {{- if ne .transport "grpc" }}
    or label_replace(
      max by (worker) (splitserve_worker_transport_degraded) == 1,
      "cause", "tcp", "", "")
    {{- end }}

# Workers' versions are not compared, since each group has its own. A rollout that advances is not
# drift, and nor are the fingerprints of canaries or of workers that await it.
SplitserveConfigDrift:
  severity: warning
  for: 30m
  summary: "Parts of the cluster are not set up alike: <$labels.cause>."
  expr: |
    {{- $outdated := "sum(max by (worker) (splitserve_worker_outdated))" }}
    label_replace(
      {{ $outdated }} > 0
      unless {{ $outdated }} < sum(max by (worker) (splitserve_worker_outdated offset 15m)),
      "cause", "rollout", "", "")
    or label_replace(
      max(count by (part) (count by (part, config_version) (splitserve_config_info))) > 1,
      "cause", "routers", "", "")
    or label_replace(
      count(count by (protocol, weights, tokenizer, rope, norm_eps, heads, dtype, layout, block_size, attention, quantization, kv_dtype) (
        splitserve_worker_fingerprint_info
        and on (worker) splitserve_worker_info{track="stable"}
        unless on (worker) splitserve_worker_outdated == 1
      )) > 1,
      "cause", "fingerprint", "", "")
    or label_replace(
      count(count by (worker) (splitserve_worker_info{state="mismatched"})),
      "cause", "mismatched", "", "")
