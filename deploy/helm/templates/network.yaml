{{- /* Who may reach each part. Ray, UCX and the workers pick their own ports. */ -}}
{{- $callers := dict
  "head" (list "head" "worker" "controller")
  "worker" (list "head" "worker" "controller" "router")
  "controller" (list "head" "worker" "router")
  "redis" (list "worker" "router")
  "ray-store" (list "head") }}
{{- if .Values.networkPolicy.enabled }}
{{- $extra := .Values.networkPolicy.extraPeers }}

{{- /* A pod on its machine's network has the machine's address, so no podSelector matches it. */}}
{{- $on_host := list }}
{{- range $name := list "router" "controller" "head" }}
  {{- if dig "podTemplate" "spec" "hostNetwork" false (get $.Values $name) }}{{ $on_host = append $on_host $name }}{{ end }}
{{- end }}
{{- range $name, $group := include "splitserve.groups" . | fromJson }}
  {{- if $group.pod.spec.hostNetwork }}{{ $on_host = append $on_host $name }}{{ end }}
{{- end }}
{{- if and $on_host (not $extra) }}
  {{- fail (printf "the NetworkPolicies would shut out the pods with hostNetwork (%s): add the machines' addresses to networkPolicy.extraPeers as an ipBlock, or set networkPolicy.enabled: false" (join ", " $on_host)) }}
{{- end }}

{{- range $part, $from := $callers }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "splitserve.metadata" (list $ $part) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "splitserve.selector" (list $ $part) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        {{- range $from }}
        - podSelector:
            matchLabels: {{- include "splitserve.selector" (list $ .) | nindent 14 }}
        {{- end }}
        {{- if and $extra (or (ne $part "ray-store") (has "head" $on_host)) }}
        {{- toYaml $extra | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
