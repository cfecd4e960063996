{{- $part := list . "head" -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {{ include "splitserve.replaceAtOnce" . }}
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
  template: {{- include "splitserve.withOverrides" (list "head" .Values.head (include "splitserve.headPod" .)) | nindent 4 }}
---
{{ include "splitserve.internalService" (list . "head" "gcs" 6379) }}

{{- define "splitserve.headPod" -}}
{{- $pod := list . .Values.head "shm" -}}
metadata:
  labels: {{- include "splitserve.selector" (list . "head") | nindent 4 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  containers:
    - name: head
      {{- include "splitserve.image" (list . "router" .Values.image) | nindent 6 }}
      command: [splitserve, node, --head]
      ports: [{name: gcs, containerPort: 6379}]
      env:
        {{- include "splitserve.rayEnv" . | indent 8 }}
        {{- if .Values.head.faultTolerance }}
        {{- include "splitserve.rayStoreEnv" . | indent 8 }}
        {{- end }}
      startupProbe: {tcpSocket: {port: gcs}, periodSeconds: 2, failureThreshold: 450}  # it awaits its store
      readinessProbe: {tcpSocket: {port: gcs}, periodSeconds: 2, timeoutSeconds: 5}
      livenessProbe: {tcpSocket: {port: gcs}, timeoutSeconds: 10, failureThreshold: 6}
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
