{{- $name := include "splitserve.name" . }}
{{- $part := list . "controller" }}
{{- $template := include "splitserve.withOverrides" (list "controller" .Values.controller (include "splitserve.controllerPod" .)) -}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  replicas: 1
  strategy: {{ include "splitserve.replaceAtOnce" . }}
  progressDeadlineSeconds: 3600  # it awaits Ray's head
  selector:
    matchLabels: {{- include "splitserve.selector" $part | nindent 6 }}
  template: {{- $template | nindent 4 }}
---
{{ include "splitserve.internalService" (list . "controller" "grpc" 50052) }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames:
      {{- range list "prefill" "decode" "colocated" }}
      - {{ $.Release.Name }}-{{ . }}
      {{- end }}
    verbs: [patch]
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-controller}
subjects:
  - kind: ServiceAccount
    name: {{ (fromYaml $template).spec.serviceAccountName | quote }}
    namespace: {{ quote .Release.Namespace }}

{{- define "splitserve.controllerPod" -}}
{{- $pod := list . .Values.controller "shm cluster" }}
{{- $own := dict "ray_cluster" .Release.Name "config_version" (include "splitserve.version" .) "drain_timeout_s" 1.0 }}
{{- range $name, $group := include "splitserve.groups" . | fromJson }}
  {{- if eq $name $group.about.role }}{{ $_ := set $own $name $group.count }}{{ end }}
  {{- /* It ends a drain that is overdue, so it needs the longest. */}}
  {{- $_ := set $own "drain_timeout_s" (maxf $own.drain_timeout_s ($group.values.engine.drain_timeout_s | default 30)) }}
{{- end -}}
metadata:
  labels: {{- include "splitserve.selector" (list . "controller") | nindent 4 }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  serviceAccountName: {{ include "splitserve.name" . }}-controller
  containers:
    - name: controller
      {{- include "splitserve.image" (list . "router" .Values.image) | nindent 6 }}
      command: [splitserve, controller]
      ports: [{name: grpc, containerPort: 50052}]
      env:
        {{- include "splitserve.rayEnv" . | indent 8 }}
        {{- include "splitserve.wireEnv" . | indent 8 }}
        - name: SPLITSERVE_CONTROLLER_ADDRESS
          value: "[$(SPLITSERVE_HOST)]:50052"
        {{- include "splitserve.settings" (mergeOverwrite (deepCopy .Values.engine) $own) | indent 8 }}
      startupProbe: {tcpSocket: {port: grpc}, periodSeconds: 2, failureThreshold: 450}  # it awaits Ray's head
      livenessProbe: {tcpSocket: {port: grpc}, timeoutSeconds: 10, failureThreshold: 6}
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
