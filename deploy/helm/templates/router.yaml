{{- $name := include "splitserve.name" . }}
{{- $part := list . "router" }}
{{- $router := .Values.router }}
{{- $pod := include "splitserve.withOverrides" (list "router" $router (include "splitserve.routerPod" .)) | fromYaml }}
{{- include "splitserve.requestStorage" (list $pod $router.downloadSize (pick .Values.engine "model")) }}
{{- include "splitserve.checkModels" (list "router" $pod (list .Values.engine.model)) }}

{{- /* A process for each core. A pod cannot see its own request, so the chart counts them. */}}
{{- $container := first $pod.spec.containers }}
{{- $resources := $container.resources }}
{{- $cpu := ($resources.limits).cpu | default ($resources.requests).cpu }}
{{- if and $cpu (not .Values.engine.api_server_count) }}
  {{- $count := include "splitserve.quantity" $cpu | float64 | ceil | int }}
  {{- with ($resources.limits).memory }}
    {{- $count = min $count (divf (include "splitserve.gib" . | float64) 0.75 | floor | int) }}
  {{- end }}
  {{- $setting := include "splitserve.settings" (dict "api_server_count" (max 1 $count | min 256)) | fromYamlArray }}
  {{- $_ := set $container "env" (concat $container.env $setting) }}
{{- end }}

{{- $replicas := $router.replicas }}
{{- $has_replicas := true }}
{{- if $router.autoscaling.enabled }}
  {{- if not $cpu }}
    {{- fail "router.autoscaling.cpuPercent is a part of the CPU request: set router.resources.requests.cpu" }}
  {{- end }}
  {{- /* The HPA has the count. But once written, the field stays: taking it out would reset it to 1. */}}
  {{- $live := lookup "apps/v1" "Deployment" .Release.Namespace (print $name "-router") }}
  {{- $had_hpa := lookup "autoscaling/v2" "HorizontalPodAutoscaler" .Release.Namespace (print $name "-router") }}
  {{- $has_replicas = eq "true" (dig "metadata" "annotations" "splitserve/has-replicas" (and (not (empty $live)) (empty $had_hpa) | toString) $live) }}
  {{- $replicas = ($live.spec).replicas }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "splitserve.metadata" $part | nindent 2 }}
  annotations: {splitserve/has-replicas: {{ quote $has_replicas }}}
spec:
  {{- if $has_replicas }}
  replicas: {{ int $replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 100%}
  progressDeadlineSeconds: 3600  # none is ready before a worker has loaded the model
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
  template: {{- toYaml $pod | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" $part | nindent 4 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  {{- range $key := list "ipFamilyPolicy" "ipFamilies" }}
  {{- with get $router.service $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  selector: {{- include "splitserve.selector" $part | nindent 4 }}
  ports:
    - name: grpc
      port: {{ int $router.service.grpcPort }}
      targetPort: grpc
      {{- if not .Values.tls.existingSecret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
    - {name: http, port: {{ int $router.service.httpPort }}, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: {{ $router.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
{{- if $router.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-router}
  minReplicas: {{ int $router.replicas }}
  maxReplicas: {{ int $router.autoscaling.maxReplicas }}
  metrics:
    - type: ContainerResource  # so that a sidecar does not count
      containerResource:
        name: cpu
        container: router
        target: {type: Utilization, averageUtilization: {{ int $router.autoscaling.cpuPercent }}}
{{- end }}

{{- define "splitserve.routerPod" -}}
{{- $part := list . "router" }}
{{- $pod := list . .Values.router "models front cluster" }}
{{- $keys := include "splitserve.keysSecret" . }}
{{- $scheme := ternary "HTTP" "HTTPS" (empty .Values.tls.existingSecret) -}}
metadata:
  labels: {{- include "splitserve.selector" $part | nindent 4 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ include "splitserve.graceSeconds" .Values.engine }}
  topologySpreadConstraints:
    - topologyKey: kubernetes.io/hostname
      maxSkew: 1
      whenUnsatisfiable: ScheduleAnyway
      matchLabelKeys: [pod-template-hash]  # or old pods count, and a rollout's may share a machine
      labelSelector:
        matchLabels: {{- include "splitserve.selector" $part | nindent 10 }}
  containers:
    - name: router
      {{- include "splitserve.image" (list . "router" .Values.image) | nindent 6 }}
      command: [splitserve, router]
      ports: [{name: grpc, containerPort: 50051}, {name: http, containerPort: 8000}]
      env:
        {{- include "splitserve.wireEnv" . | indent 8 }}
        {{- include "splitserve.directoryEnv" . | indent 8 }}
        {{- include "splitserve.hubEnv" . | indent 8 }}
        {{- include "splitserve.secretEnv" (list "SPLITSERVE_ADMIN_TOKEN" $keys "admin-token") | indent 8 }}
        {{- if .Values.auth.enabled }}
        {{- include "splitserve.secretEnv" (list "SPLITSERVE_API_KEY" $keys "api-key" "optional") | indent 8 }}
        {{- include "splitserve.secretEnv" (list "SPLITSERVE_TENANTS" $keys "tenants" "optional") | indent 8 }}
        {{- end }}
        {{- $own := dict "host" "::" "grpc_port" 50051 "http_port" 8000 "ray_cluster" .Release.Name "config_version" (include "splitserve.version" .) }}
        {{- $_ := set $own "controller_address" (printf "%s:50052" (include "splitserve.host" (list . "-controller"))) }}
        {{- $own = merge $own (dict "canary_share" .Values.canary.share "canary_mode" .Values.canary.mode "allow_unauthenticated" (not .Values.auth.enabled)) }}
        {{- if .Values.tls.existingSecret }}
        {{- $own = merge $own (dict "ssl_certfile" "/tls/front/tls.crt" "ssl_keyfile" "/tls/front/tls.key") }}
        {{- end }}
        {{- $engine := omit .Values.engine "autoscale" "autoscale_dry_run" "autoscale_window_s" "min_workers" "max_workers" }}
        {{- include "splitserve.settings" (merge (deepCopy $engine) $own) | indent 8 }}
      lifecycle:
        preStop: {sleep: {seconds: 5}}  # until the Service has stopped sending here
      startupProbe:  # it downloads the tokenizer
        httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 150
      livenessProbe:
        httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        httpGet: {path: /readyz, port: http, scheme: {{ $scheme }}}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: 3
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
