{{- $cache := .Values.modelCache }}
{{- if and $cache.enabled (not $cache.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "splitserve.metadata" (list . "models") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}  # it may hold a model that is nowhere else
spec:
  accessModes: {{ toJson $cache.accessModes }}
  resources: {requests: {storage: {{ quote $cache.size }}}}
  {{- with $cache.storageClassName }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end }}
{{- $models := list }}
{{- range include "splitserve.groups" . | fromJson }}
{{- $settings := include "splitserve.workerSettings" .values | fromJson }}
{{- $model := pick $settings "model" "revision" "spec_model" }}
{{- if has $settings.spec_method (list "eagle3" "medusa") }}{{ $_ := set $model "spec_method" $settings.spec_method }}{{ end }}
{{- if and $cache.download .count }}{{ $models = append $models $model | uniq }}{{ end }}
{{- end }}
{{- /* It runs where routers do, and reaches the hub as they do. */}}
{{- $values := set (omit .Values.router "podTemplate") "podTemplate" $cache.podTemplate }}
{{- range $models }}
{{- $template := include "splitserve.withOverrides" (list "modelCache" $values (include "splitserve.downloadPod" (list $ .))) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  # A Job cannot be changed, so another model makes another Job.
  name: {{ include "splitserve.name" $ }}-download-{{ $template | fromYaml | toJson | sha256sum | trunc 6 }}
  labels: {{- include "splitserve.labels" (list $ "download") | nindent 4 }}
spec:
  template: {{- $template | nindent 4 }}
{{- end }}

{{/* Takes (list $ settings). */}}
{{- define "splitserve.downloadPod" -}}
{{- $ := first . }}{{ $pod := list $ $.Values.router "models" -}}
metadata:
  labels: {{- include "splitserve.selector" (list $ "download") | nindent 4 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: download
      {{- include "splitserve.image" (list $ "router" $.Values.image) | nindent 6 }}
      command: [splitserve, download]
      env:
        {{- include "splitserve.hubEnv" $ | indent 8 }}
        {{- include "splitserve.settings" (last .) | indent 8 }}
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
