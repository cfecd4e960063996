{{- $name := include "splitserve.name" . }}
{{- $service := .Values.router.service }}

{{- range $protocol, $ingress := dict "http" .Values.ingress "grpc" .Values.grpcIngress }}
{{- if $ingress.enabled }}
{{- /* By default nginx takes 1 MiB and ends an answer after a silent minute. A gRPC call is one body. */}}
{{- $nginx := dict "proxy-buffering" "off" "proxy-read-timeout" "3600" "proxy-send-timeout" "3600" }}
{{- $_ := set $nginx "proxy-body-size" ($.Values.engine.max_request_bytes | default 8388608 | int64 | toString) }}
{{- $_ := set $nginx "backend-protocol" (print (upper $protocol) (ternary "" "S" (empty $.Values.tls.existingSecret))) }}
{{- $annotations := dict }}
{{- range $key, $value := $nginx }}{{ $_ := set $annotations (print "nginx.ingress.kubernetes.io/" $key) $value }}{{ end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}-{{ $protocol }}
  labels: {{- include "splitserve.labels" (list $ "router") | nindent 4 }}
  annotations: {{- mergeOverwrite $annotations ($ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    - http:
        paths:
          {{- /* The gRPC port has nothing private. */}}
          {{- range ternary $ingress.paths (list "/") (eq $protocol "http") }}
          - path: {{ quote . }}
            pathType: Prefix
            backend: {service: {name: {{ $name }}, port: {name: {{ $protocol }}}}}
          {{- end }}
      {{- with $ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
{{- end }}

{{- with .Values.httpRoute }}
{{- if .enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "splitserve.routeHead" (list $ "http" .) }}
  rules:
    - matches:
        {{- range .paths }}
        - path: {type: PathPrefix, value: {{ quote . }}}
        {{- end }}
      backendRefs: [{name: {{ $name }}, port: {{ int $service.httpPort }}}]
      {{- with .timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
    {{- if $.Values.inferencePool.enabled }}
    {{- /* The endpoint picker reads a request's body, and knows only these. */}}
    - matches:
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/chat/completions}
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}]
      {{- with .timeouts }}
      timeouts: {{ toJson . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}

{{- if .Values.grpcRoute.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: GRPCRoute
{{ include "splitserve.routeHead" (list . "grpc" .Values.grpcRoute) }}
  rules:
    - backendRefs: [{name: {{ $name }}, port: {{ int $service.grpcPort }}}]
{{- end }}

{{- if .Values.inferencePool.enabled }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ $name }}
  labels: {{- include "splitserve.labels" (list . "router") | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "splitserve.selector" (list . "router") | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef: {{ toJson .Values.inferencePool.endpointPickerRef }}
{{- end }}

{{/* Takes (list $ protocol route's-values). */}}
{{- define "splitserve.routeHead" -}}
{{- $ := first . }}{{ $route := last . -}}
metadata:
  name: {{ include "splitserve.name" $ }}-{{ index . 1 }}
  labels: {{- include "splitserve.labels" (list $ "router") | nindent 4 }}
  annotations: {{ toJson ($route.annotations | default dict) }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
{{- end -}}
