{{- if not .Values.redis.urlSecret }}
{{- $part := list . "redis" }}
{{- $options := list "--maxmemory" .Values.redis.maxMemory "--maxmemory-policy" "allkeys-lru" }}
{{- $pod := include "splitserve.redisPod" (list . "redis" "redis-password" $options) }}
{{- $template := include "splitserve.withOverrides" (list "redis" .Values.redis $pod) }}
{{- include "splitserve.checkDirectory" (list (fromYaml $template) .Values.redis.maxMemory) }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {{ include "splitserve.replaceAtOnce" . }}
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
  template: {{- $template | nindent 4 }}
---
{{ include "splitserve.internalService" (list . "redis" "redis" 6379) }}
{{- end }}

{{- if and .Values.head.faultTolerance (not .Values.rayStore.address) }}
{{- $part := list . "ray-store" }}
{{- $options := list "--dir" "/data" "--appendonly" "yes" "--appendfsync" "always" }}
{{- /* Whoever can write to Ray's store can run code, so it has Ray's secret and not the directory's. */}}
{{- $pod := include "splitserve.redisPod" (list . "ray-store" "ray-token" $options) }}
{{- $store := deepCopy .Values.rayStore }}
{{- $_ := set $store "volumeMounts" (append ($store.volumeMounts | default list) (dict "name" "data" "mountPath" "/data")) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  serviceName: {{ include "splitserve.name" . }}-ray-store
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
  template: {{- include "splitserve.withOverrides" (list "rayStore" $store $pod) | nindent 4 }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete}  # the state is one installation's
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: {{ quote $store.size }}}}
        {{- with $store.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
---
{{ include "splitserve.internalService" (list . "ray-store" "redis" 6379) }}
{{- end }}

{{/* Takes (list $ part password's-key options). */}}
{{- define "splitserve.redisPod" -}}
{{- $ := first . }}{{ $pod := list $ dict "" -}}
metadata:
  labels: {{- include "splitserve.selector" (slice . 0 2) | nindent 4 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  containers:
    - name: redis
      image: {{ quote $.Values.redis.image }}
      {{- /* Every address of both families. The dash lets it start on a machine without IPv6. */}}
      command: {{ concat (list "redis-server" "--bind" "*" "-::*" "--port" "6379" "--save" "" "--requirepass" "$(PASSWORD)") (index . 3) | toJson }}
      ports: [{name: redis, containerPort: 6379}]
      env:
        {{- include "splitserve.secretEnv" (list "PASSWORD" (include "splitserve.internalSecret" $) (index . 2)) | indent 8 }}
      readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
      livenessProbe: {tcpSocket: {port: redis}, timeoutSeconds: 10, failureThreshold: 6}
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
