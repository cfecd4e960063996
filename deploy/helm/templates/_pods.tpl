{{/* Takes (list $ part's-values volumes): what every pod's spec has. */}}
{{- define "splitserve.pod" -}}
{{- $ := first . -}}
enableServiceLinks: false
securityContext: {{ toJson $.Values.podSecurityContext }}
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
  - name: {{ quote . }}
{{- end }}
{{- end }}
volumes:
{{- range include "splitserve.volumes" . | fromYamlArray }}
  - {{ omit . "mount" | toJson }}
{{- end }}
{{- end -}}

{{/* Takes the same: what every container has. */}}
{{- define "splitserve.container" -}}
{{- $part := index . 1 -}}
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  readOnlyRootFilesystem: true
  {{- /* The image's prlimit gains that one capability as it starts, which counts as an escalation. */}}
  allowPrivilegeEscalation: {{ $part.unlimitedMemlock | default false }}
  capabilities: {drop: [ALL]{{ if $part.unlimitedMemlock }}, add: [SYS_RESOURCE]{{ end }}}
volumeMounts:
{{- range include "splitserve.volumes" . | fromYamlArray }}
  - {{ set .mount "name" .name | toJson }}
{{- end }}
{{- end -}}

{{- define "splitserve.volumes" -}}
{{- $ := index . 0 }}{{ $part := index . 1 }}{{ $wanted := index . 2 | splitList " " -}}
- {name: tmp, mount: {mountPath: /tmp}, emptyDir: {}}
{{- if has "shm" $wanted }}
- name: shm
  mount: {mountPath: /dev/shm}
  emptyDir: {medium: Memory, sizeLimit: {{ $part.shmSize | default "256Mi" | toJson }}}
{{- end }}
{{- if has "models" $wanted }}
{{- $cache := $.Values.modelCache }}
- name: models
  mount: {mountPath: /models{{ if $cache.readOnly }}, readOnly: true{{ end }}}
  {{- if or $cache.enabled $cache.existingClaim }}
  persistentVolumeClaim:
    claimName: {{ $cache.existingClaim | default (printf "%s-models" (include "splitserve.name" $)) | quote }}
    {{- if $cache.readOnly }}
    readOnly: true
    {{- end }}
  {{- else }}
  emptyDir: {}
  {{- end }}
{{- end }}
{{- range $name, $secret := dict "front" $.Values.tls.existingSecret "cluster" $.Values.tls.clusterSecret }}
{{- if and $secret (has $name $wanted) }}
- {name: {{ $name }}-tls, mount: {mountPath: /tls/{{ $name }}}, secret: {secretName: {{ quote $secret }}}}
{{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list $ target image's-values). `make images` writes the file image-tag. */}}
{{- define "splitserve.image" -}}
{{- $ := index . 0 }}{{ $target := index . 1 }}{{ $image := index . 2 }}
{{- $tag := $image.tag | default ($.Files.Get "image-tag" | trim) | default $.Chart.AppVersion }}
{{- $digest := get $image (print $target "Digest") -}}
image: "{{ $image.repository }}-{{ $target }}{{ if $digest }}@{{ $digest }}{{ else }}:{{ $tag }}{{ end }}"
imagePullPolicy: {{ $image.pullPolicy }}
{{- end -}}

{{/* Takes the settings of a part that drains. */}}
{{- define "splitserve.graceSeconds" -}}
{{ add (ceil (.drain_timeout_s | default 30)) 20 }}
{{- end -}}

{{/*
The strategy of a Deployment of one. The old pod is told to end before the new one starts, but the
new one does not wait for it, as it would with Recreate: on a lost machine a pod never ends.
*/}}
{{- define "splitserve.replaceAtOnce" -}}
{type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
{{- end -}}

{{/* Takes (list $ part port's-name port): a Service for the release's own pods. */}}
{{- define "splitserve.internalService" -}}
{{- $part := slice . 0 2 -}}
apiVersion: v1
kind: Service
metadata: {{- include "splitserve.metadata" $part | nindent 2 }}
spec:
  {{- with (first .).Values.podIpFamily }}
  ipFamilies: [{{ . }}]
  {{- end }}
  selector: {{- include "splitserve.selector" $part | nindent 4 }}
  ports: [{name: {{ index . 2 }}, port: {{ index . 3 }}, targetPort: {{ index . 2 }}}]
{{- end -}}
