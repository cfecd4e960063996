# templates/monitoring.yaml makes Grafana's JSON of this, and confines each metric to the release.
# A panel's queries are keyed by their legends, where <label> is that label's value. [..] is
# Grafana's rate interval, and `line` draws a limit. Each row explains the ones above it.
rows:
  - title: Goodput
    panels:
      - title: Goodput
        about: Requests that finished within the routers' SLOs, beside all that ended.
        unit: reqps
        queries:
          within the SLOs: sum(rate(splitserve_slo_requests_total[..]) - rate(splitserve_slo_missed_requests_total[..]))
          ended: sum(rate(splitserve_requests_total[..]))
      - title: Share within the SLOs
        about: Failures, and refusals for the SLOs, a full queue or want of a worker, count against it. The line is the objective.
        unit: percentunit
        line: {{ .goodput }}
        queries:
          share: >-
            sum(rate(splitserve_slo_requests_total[..]) - rate(splitserve_slo_missed_requests_total[..]))
            / sum(rate(splitserve_slo_requests_total[..])
            or rate(splitserve_requests_total{outcome="failed"}[..])
            or rate(splitserve_refusals_total{cause="queue"}[..])
            or rate(splitserve_refusals_total{cause="unavailable"}[..]))
      - title: Outcomes
        unit: reqps
        queries:
          <outcome>: sum by (outcome) (rate(splitserve_requests_total{outcome!="refused"}[..]))
          refused for <cause>: sum by (cause) (rate(splitserve_refusals_total[..]))
      - title: Tokens a second
        queries:
          prompt: sum(rate(splitserve_prompt_tokens_total[..]))
          output: sum(rate(splitserve_streamed_tokens_total[..]))

  - title: Latency
    panels:
      {{- range $latency := list "ttft" "tpot" }}
      - title: {{ upper $latency }}
        about: The line is the SLO.
        unit: s
        line: {{ get $ (print $latency "_s") }}
        queries:
          {{- range list 50 90 99 }}
          p{{ . }}: histogram_quantile(0.{{ . }}, sum by (le) (rate(splitserve_{{ $latency }}_seconds_bucket[..])))
          {{- end }}
      {{- end }}
      - title: Parts of TTFT
        about: The mean of finished requests.
        unit: s
        stacked: true
        queries:
          <part>: sum by (part) (rate(splitserve_ttft_part_seconds_total[..])) / scalar(sum(rate(splitserve_queue_seconds_count[..])))
      - title: Gaps in streams
        about: Stalls that a request's mean TPOT hides.
        unit: s
        queries:
          p99 of <shape>: histogram_quantile(0.99, sum by (shape, le) (rate(splitserve_token_gap_seconds_bucket[..])))

  - title: By revision
    panels:
      - title: Outcomes by revision
        about: A rescued request began on a canary, and a stable worker finished it.
        unit: reqps
        queries:
          <track> <config_version> <outcome>: sum by (track, config_version, outcome) (rate(splitserve_revision_requests_total[..]))
      {{- range $latency := list "ttft" "tpot" }}
      - title: {{ upper $latency }} by revision
        about: The 90th percentile. The line is the SLO.
        unit: s
        line: {{ get $ (print $latency "_s") }}
        queries:
          <track> <config_version>: histogram_quantile(0.9, sum by (track, config_version, le) (rate(splitserve_revision_{{ $latency }}_seconds_bucket[..])))
      {{- end }}
      - title: Workers by revision
        queries:
          <role> <track> <config_version>: >-
            count by (role, track, config_version)
            (max by (worker, role, track, config_version) (splitserve_worker_info{state="ready"}))

  - title: Capacity
    panels:
      - title: Workers needed and ready
        about: A side that needs about as many workers as it has is the bottleneck. Canaries count in neither.
        queries:
          <side> needed: sum by (side) (rate(splitserve_needed_worker_seconds_total[..]))
          <role> ready: >-
            sum by (role) (max by (worker, role) (splitserve_worker_ready)
            unless on (worker) splitserve_worker_info{track="canary"})
      - title: Requests on workers
        queries:
          waiting on <role>: sum by (role) (max by (worker, role) (splitserve_worker_waiting_requests))
          running on <role>: sum by (role) (max by (worker, role) (splitserve_worker_running_requests))
      - title: Worker states
        queries:
          <state>: count by (state) (max by (worker, state) (splitserve_worker_info))
          outdated: sum(max by (worker) (splitserve_worker_outdated))
      - title: Routers
        about: The use of its one core by each router's busiest process.
        unit: percentunit
        queries:
          <pod>: max by (pod) (rate(splitserve_event_loop_seconds_total[..]))

  - title: Pools and cache
    panels:
      - title: KV blocks in use
        about: Cached blocks are not in use, since they give way to requests.
        unit: percentunit
        line: 0.9
        queries:
          <worker>: >-
            max by (worker) (sum without (state) (splitserve_worker_kv_blocks{state="in_use"})
            / (sum without (state) (splitserve_worker_kv_blocks) > 0))
      - title: Preemptions a second
        queries:
          <tenant>: sum by (tenant) (max by (worker, tenant) (rate(splitserve_worker_preemptions_total[..])))
      - title: Hit rate by tier
        unit: percentunit
        stacked: true
        queries:
          <tier>: sum by (tier) (rate(splitserve_prefix_tokens_total{tier!="miss"}[..])) / scalar(sum(rate(splitserve_prefix_tokens_total[..])))
      - title: Missed tokens a second
        about: By tenant and prompt version.
        queries:
          <tenant> <prompt_version>: sum by (tenant, prompt_version) (rate(splitserve_prefix_tokens_total{tier="miss"}[..]))

  - title: Transfers
    panels:
      - title: Pulls a second
        queries:
          complete: sum(max by (worker) (rate(splitserve_worker_transfers_total[..])))
          failed: sum(max by (worker) (rate(splitserve_worker_transfer_failures_total[..])))
      - title: Time for a pull
        about: The line is a quarter of the TTFT SLO.
        unit: s
        line: {{ divf .ttft_s 4 }}
        queries:
          <worker>: max by (worker) (rate(splitserve_worker_transfer_seconds_total[..]) / (rate(splitserve_worker_transfers_total[..]) > 0))
      - title: Bandwidth while reading
        unit: Bps
        queries:
          <worker>: max by (worker) (rate(splitserve_worker_transfer_bytes_total[..]) / (rate(splitserve_worker_transfer_seconds_total[..]) > 0))
      - title: Workers by transport
        queries:
          <transport>: count by (transport) (max by (worker, transport) (splitserve_worker_info{state="ready"}))
          fallen to TCP: sum(max by (worker) (splitserve_worker_transport_degraded))

  - title: Steps
    panels:
      - title: Drafts kept
        about: Empty without speculation.
        unit: percentunit
        line: 0.3
        queries:
          <worker>: max by (worker) (rate(splitserve_worker_accepted_draft_tokens_sum[..]) / (rate(splitserve_worker_draft_tokens_total[..]) > 0))
      - title: Tokens in a step
        queries:
          <worker> (<role>): max by (worker, role) (rate(splitserve_worker_step_tokens_total[..]) / (rate(splitserve_worker_steps_total[..]) > 0))
      - title: Time in each phase
        about: As a share of the role's time. The rest is idle.
        unit: percentunit
        queries:
          <role> <phase>: avg by (role, phase) (max by (worker, role, phase) (rate(splitserve_worker_step_seconds_total[..])))
      - title: Step time
        about: Without speculation, a stream gets one token a step. The line is the TPOT SLO.
        unit: s
        line: {{ .tpot_s }}
        queries:
          <worker> (<role>): >-
            max by (worker, role) (sum without (phase) (rate(splitserve_worker_step_seconds_total[..]))
            / (rate(splitserve_worker_steps_total[..]) > 0))
