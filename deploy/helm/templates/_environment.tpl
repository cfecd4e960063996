{{/* Takes a map of variables, each a text or {valueFrom: ...}. */}}
{{- define "splitserve.env" -}}
{{- range $name, $value := . }}
- name: {{ $name | quote }}
  {{- if kindIs "map" $value }}
  valueFrom: {{ toJson $value.valueFrom }}
  {{- else }}
  value: {{ $value | replace "$" "$$" | toJson }}  # Kubernetes would expand a single $
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes a map of settings. They are in the pod itself, so a pod keeps its version for life. */}}
{{- define "splitserve.settings" -}}
{{- range $key, $value := . }}
{{- if not (kindIs "invalid" $value) }}
{{- include "splitserve.env" (dict (printf "SPLITSERVE_%s" (upper $key)) (ternary $value (toJson $value) (kindIs "string" $value))) }}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list variable secret key), and "optional" as a fourth. */}}
{{- define "splitserve.secretEnv" }}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}{{ if has "optional" (slice . 3) }}, optional: true{{ end }}}
{{- end -}}

{{- define "splitserve.rayEnv" }}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: SPLITSERVE_HOST
  valueFrom: {fieldRef: {fieldPath: status.podIP}}
- name: SPLITSERVE_RAY_ADDRESS
  value: {{ include "splitserve.host" (list . "-head") }}:6379
- name: RAY_AUTH_MODE
  value: token
{{- include "splitserve.secretEnv" (list "RAY_AUTH_TOKEN" (include "splitserve.internalSecret" .) "ray-token") }}
{{- end -}}

{{- define "splitserve.rayStoreEnv" }}
{{- $store := .Values.rayStore }}
- name: RAY_REDIS_ADDRESS
  value: {{ $store.address | default (printf "%s:6379" (include "splitserve.host" (list . "-ray-store"))) | quote }}
{{- if not $store.address }}
{{- include "splitserve.secretEnv" (list "REDIS_PASSWORD" (include "splitserve.internalSecret" .) "ray-token") }}
{{- else if $store.passwordSecret }}
{{- include "splitserve.secretEnv" (list "REDIS_PASSWORD" $store.passwordSecret "password") }}
{{- end }}
- name: RAY_external_storage_namespace
  value: "{{ .Release.Namespace }}.{{ .Release.Name }}"
{{- end -}}

{{/* What routers, workers and the controller know each other by. */}}
{{- define "splitserve.wireEnv" }}
{{- include "splitserve.secretEnv" (list "SPLITSERVE_CLUSTER_SECRET" (include "splitserve.internalSecret" .) "cluster-secret") }}
{{- if .Values.tls.clusterSecret }}
{{- include "splitserve.settings" (dict "cluster_certfile" "/tls/cluster/tls.crt" "cluster_keyfile" "/tls/cluster/tls.key" "cluster_ca_certs" "/tls/cluster/ca.crt") }}
{{- end }}
{{- end -}}

{{- define "splitserve.directoryEnv" }}
{{- if .Values.redis.urlSecret }}
{{- include "splitserve.secretEnv" (list "SPLITSERVE_REDIS_URL" .Values.redis.urlSecret "url") }}
{{- else }}
{{- include "splitserve.secretEnv" (list "DIRECTORY_PASSWORD" (include "splitserve.internalSecret" .) "redis-password") }}
- name: SPLITSERVE_REDIS_URL
  value: redis://:$(DIRECTORY_PASSWORD)@{{ include "splitserve.host" (list . "-redis") }}:6379
{{- end }}
{{- end -}}

{{- define "splitserve.hubEnv" }}
{{- if .Values.modelCache.readOnly }}
{{- include "splitserve.env" (dict "HF_HOME" "/tmp/huggingface" "HF_HUB_CACHE" "/models/hub" "HF_HUB_OFFLINE" "1") }}
{{- else }}
{{- include "splitserve.env" (dict "HF_HOME" "/models") }}
{{- end }}
{{- with .Values.hub.tokenSecret }}
{{- include "splitserve.secretEnv" (list "HF_TOKEN" . "token") }}
{{- end }}
{{- end -}}
