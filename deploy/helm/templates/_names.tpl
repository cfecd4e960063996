{{/* Short enough for the longest name that is made from it. */}}
{{- define "splitserve.name" -}}
{{- if not .Values.inferencePool }}{{/* Here, because every template starts with a name. */}}
{{- fail "the values lack this chart's defaults: upgrade with --reset-then-reuse-values, not --reuse-values" }}
{{- end }}
{{- $name := ternary .Release.Name (printf "%s-splitserve" .Release.Name) (contains "splitserve" .Release.Name) -}}
{{- if gt (len $name) 32 -}}
{{- printf "%s-%s" ($name | trunc 25 | trimSuffix "-") ($name | sha256sum | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{/* Takes (list $ component). Pods carry only these, so a new chart version restarts none. */}}
{{- define "splitserve.selector" -}}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
splitserve/part: {{ last . }}
{{- end -}}

{{- define "splitserve.labels" -}}
{{ include "splitserve.selector" . }}
app.kubernetes.io/name: splitserve
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* Takes (list $ part): the metadata of an object that is named for its part. */}}
{{- define "splitserve.metadata" -}}
name: {{ include "splitserve.name" (first .) }}-{{ last . }}
labels: {{- include "splitserve.labels" . | nindent 2 }}
{{- end -}}

{{/* Takes (list $ suffix): the DNS name of that Service. */}}
{{- define "splitserve.host" -}}
{{ include "splitserve.name" (first .) }}{{ last . }}.{{ (first .).Release.Namespace }}.svc
{{- end -}}

{{- define "splitserve.keysSecret" -}}
{{ .Values.auth.existingSecret | default (include "splitserve.name" .) }}
{{- end -}}

{{- define "splitserve.internalSecret" -}}
{{ .Values.auth.internalSecret | default (printf "%s-internal" (include "splitserve.name" .)) }}
{{- end -}}
