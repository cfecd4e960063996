{{/*
Takes (list name part's-values pod's-YAML), and gives the pod template with the user's values in it:
first the named ones, such as `tolerations`, and then `podTemplate`. A worker group has a list,
`podTemplates`, with those that it inherits. The name is for messages.
*/}}
{{- define "splitserve.withOverrides" -}}
{{- $name := index . 0 }}{{ $values := index . 1 }}{{ $pod := index . 2 | fromYaml }}
{{- with $pod.Error }}{{ fail (printf "%s: a value has broken the pod's YAML: %s" $name .) }}{{ end }}
{{- $labels := deepCopy $pod.metadata.labels }}
{{- $main := (first $pod.spec.containers).name }}
{{- include "splitserve.merge" (list $pod (include "splitserve.namedValues" (list $main $values) | fromYaml)) }}
{{- range $values.podTemplates | default (list $values.podTemplate) | compact }}
  {{- include "splitserve.checkPodTemplate" (list $name . $main $labels) }}
  {{- include "splitserve.merge" (list $pod .) }}
{{- end }}
{{- $spec := $pod.spec }}

{{- /* By default a pod stays five minutes on a lost machine. The first toleration of a key counts. */}}
{{- range list "unreachable" "not-ready" }}
  {{- $toleration := dict "key" (print "node.kubernetes.io/" .) "operator" "Exists" "effect" "NoExecute" "tolerationSeconds" 60 }}
  {{- $_ := set $spec "tolerations" (append ($spec.tolerations | default list) $toleration) }}
{{- end }}

{{- /* Otherwise it would get the machine's DNS, which knows no Service. */}}
{{- if and $spec.hostNetwork (not $spec.dnsPolicy) }}
  {{- $_ := set $spec "dnsPolicy" "ClusterFirstWithHostNet" }}
{{- end }}

{{- range concat $spec.containers ($spec.initContainers | default list) }}
  {{- if not .securityContext }}{{/* The `restricted` level asks this of every container. */}}
    {{- $_ := set . "securityContext" (dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL"))) }}
  {{- end }}
  {{- include "splitserve.checkContainer" (list $name . $main) }}
{{- end }}
{{- toYaml $pod }}
{{- end -}}

{{/* Takes (list container's-name part's-values): the named values, as a part of a pod template. */}}
{{- define "splitserve.namedValues" -}}
{{- $values := last . -}}
{{- with $values.podAnnotations }}
metadata: {annotations: {{ toJson . }}}
{{- end }}
spec:
  {{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" "volumes" }}
  {{- with get $values $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  containers:
    - name: {{ first . }}
      resources: {{ toJson ($values.resources | default dict) }}
      volumeMounts: {{ toJson ($values.volumeMounts | default list) }}
      {{- with $values.env }}
      env: {{- include "splitserve.env" . | indent 8 }}
      {{- end }}
{{- end -}}

{{/* Takes (list base changes), and changes the base. Maps are merged, and null removes a key. */}}
{{- define "splitserve.merge" -}}
{{- $base := first . }}
{{- range $key, $new := last . }}
  {{- if kindIs "invalid" $new }}
    {{- $_ := unset $base $key }}
  {{- else if kindIs "map" $new }}
    {{- if not (kindIs "map" (get $base $key)) }}{{ $_ := set $base $key dict }}{{ end }}
    {{- include "splitserve.merge" (list (get $base $key) $new) }}
  {{- else if and (kindIs "slice" $new) (has $key (list "containers" "initContainers" "env" "volumes" "volumeMounts")) }}
    {{- range $new }}{{ include "splitserve.mergeItem" (list $base $key .) }}{{ end }}
  {{- else }}
    {{- $_ := set $base $key (deepCopy $new) }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list base list's-key item), and merges the item into the one of its name, or adds it. */}}
{{- define "splitserve.mergeItem" -}}
{{- $base := index . 0 }}{{ $key := index . 1 }}{{ $new := index . 2 }}
{{- $items := get $base $key | default list }}
{{- /* One volume may be mounted at several paths. */}}
{{- $identity := ternary "mountPath" "name" (hasKey $new "mountPath") }}
{{- $old := dict }}
{{- range $items }}{{ if eq (get . $identity) (get $new $identity) }}{{ $old = . }}{{ end }}{{ end }}
{{- if not $old }}{{ $_ := set $base $key (append $items $old) }}{{ end }}
{{- /* A variable or a volume has only one source. */}}
{{- range keys $old }}
  {{- if or (eq $key "env") (and (eq $key "volumes") (not (hasKey $new .))) }}{{ $_ := unset $old . }}{{ end }}
{{- end }}
{{- include "splitserve.merge" (list $old $new) }}
{{- end -}}
