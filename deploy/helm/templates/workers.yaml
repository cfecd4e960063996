{{- $configured := include "splitserve.configured" . | fromJson }}
{{- $rollout := .Values.rollout }}
{{- $part := list . "worker" }}

{{- /* The workers in each role now, which differ from `replicas` once a role has changed in place. */}}
{{- $lives := dict }}{{ $working := dict "prefill" 0 "decode" 0 "colocated" 0 }}
{{- range $group, $_ := $configured }}
  {{- $live := lookup "apps/v1" "Deployment" $.Release.Namespace (printf "%s-%s" $.Release.Name $group) }}
  {{- $_ := set $lives $group $live }}
  {{- range $job, $count := (dig "metadata" "annotations" "splitserve/jobs" "{}" $live | fromJson).jobs }}
    {{- $_ := set $working $job (add (get $working $job) $count) }}
  {{- end }}
{{- end }}

{{- range $group, $its := include "splitserve.groups" . | fromJson }}
{{- $name := printf "%s-%s" $.Release.Name $group }}
{{- $about := merge $its.about (dict "version" 2 "pod_wait_s" $rollout.podWaitSeconds) }}
{{- $replicas := $its.count }}
{{- $has_replicas := true }}

{{- /* Others scale the three roles too, and an upgrade must not undo what they did. */}}
{{- if hasKey $configured $group }}
  {{- $_ := set $about "configured" $configured }}
  {{- $live := get $lives $group }}
  {{- $before := dig "metadata" "annotations" "splitserve/chart" "{}" $live | fromJson }}
  {{- if or (kindIs "invalid" (get $configured $group)) (and $.Values.engine.autoscale (ne $group "colocated")) }}
    {{- /* Once written, the field stays: taking it out would reset it to 1. */}}
    {{- $has_replicas = $before.has_replicas | default false }}
    {{- $replicas = ($live.spec).replicas }}
  {{- else if and $live (has (toJson $configured) (list (toJson $before.configured) (toJson $working))) }}
    {{- $replicas = $live.spec.replicas }}
  {{- else if $live }}
    {{- /* The controller ends a role's last worker, once another one can generate. */}}
    {{- $replicas = max $replicas (min $live.spec.replicas 1) }}
  {{- end }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels:
    {{- include "splitserve.labels" $part | nindent 4 }}
    splitserve/group: {{ $group }}
  annotations:
    splitserve/chart: {{ set $about "has_replicas" $has_replicas | toJson | quote }}
spec:
  {{- if $has_replicas }}
  replicas: {{ int $replicas }}
  {{- end }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {{ pick $rollout "maxSurge" "maxUnavailable" | toJson }}
  minReadySeconds: {{ int $rollout.minReadySeconds }}
  {{- /* An hour to pull the image and load the model. */}}
  progressDeadlineSeconds: {{ add 3600 $rollout.podWaitSeconds $rollout.minReadySeconds }}
  selector:
    matchLabels:
      {{- include "splitserve.selector" $part | nindent 6 }}
      splitserve/group: {{ $group }}
  template: {{- toYaml $its.pod | nindent 4 }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.workers.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
    {{- /* A canary that never gets ready would use the budget up, and no machine could be drained. */}}
    matchExpressions: [{key: splitserve/group, operator: NotIn, values: [canary-prefill, canary-decode]}]
