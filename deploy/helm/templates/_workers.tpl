{{/*
JSON: for each worker group, its `values`, the `count` that it starts with, its `pod` template and
`version`, and what the controller is told `about` it.
*/}}
{{- define "splitserve.groups" -}}
{{- $groups := dict }}
{{- $shared := dict "engine" dict "image" .Values.image }}
{{- range $key := .Files.Lines "worker-settings.txt" }}
  {{- if hasKey $.Values.engine $key }}{{ $_ := set $shared.engine $key (get $.Values.engine $key) }}{{ end }}
{{- end }}

{{- /* A group's values come in layers, of which the last counts most. */}}
{{- $base := dict }}
{{- range $role, $count := include "splitserve.configured" . | fromJson }}
  {{- $ranks := get $.Values.engine (printf "%s_tensor_parallel_size" $role) | default $.Values.engine.tensor_parallel_size | default 1 }}
  {{- $_ := set $base $role (list $shared (dict "engine" (dict "tensor_parallel_size" $ranks)) $.Values.workers) }}
  {{- $layers := append (get $base $role) (get $.Values $role) }}
  {{- $_ := set $groups $role (dict "layers" $layers "count" (ternary 1 $count (kindIs "invalid" $count)) "about" (dict "role" $role)) }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
  {{- $canary := get $.Values.canary $role }}
  {{- if $canary.replicas }}
    {{- $layers := concat (get $groups $role).layers (list (pick $.Values.canary "engine" "image") $canary (dict "engine" (dict "canary" true))) }}
    {{- $_ := set $groups (print "canary-" $role) (dict "layers" $layers "count" $canary.replicas "about" (dict "role" $role "is_canary" true)) }}
  {{- end }}
{{- end }}
{{- range $name, $pool := .Values.engine.pools }}
  {{- $role := $pool.role | default "decode" }}
  {{- $layers := concat (get $base $role) (list (get $.Values.pools $name) (dict "engine" (dict "pools" (dict $name (omit $pool "workers"))))) }}
  {{- $_ := set $groups (print "pool-" $name) (dict "layers" $layers "count" (dig "workers" 1 $pool) "about" (dict "role" $role "pool" $name)) }}
{{- end }}

{{- range $name, $group := $groups }}
  {{- $values := include "splitserve.inherit" $group.layers | fromJson }}
  {{- if eq (toString $values.gpus) "auto" }}{{ $_ := set $values "gpus" $values.engine.tensor_parallel_size }}{{ end }}
  {{- $pod := include "splitserve.withOverrides" (list $name $values (include "splitserve.workerPod" (list $ $values))) | fromYaml }}
  {{- include "splitserve.requestDevices" (list $name $pod $values) }}
  {{- include "splitserve.requestStorage" (list $pod $values.downloadSize (include "splitserve.workerSettings" $values | fromJson)) }}

  {{- /* The group's name is not in the digest, so that a worker can change role in place. */}}
  {{- $version := toJson $pod | sha256sum | trunc 10 }}
  {{- $_ := merge $pod.metadata.labels (dict "splitserve/group" $name "splitserve/job" $name "splitserve/version" $version) }}
  {{- include "splitserve.mergeItem" (list (first $pod.spec.containers) "env" (dict "name" "SPLITSERVE_CONFIG_VERSION" "value" $version)) }}
  {{- $about := merge $group.about (dict "is_canary" false "pool" "") }}
  {{- $_ := set $groups $name (dict "values" $values "count" $group.count "pod" $pod "version" $version "about" $about) }}
{{- end }}
{{- toJson $groups }}
{{- end -}}

{{/* JSON: the `replicas` of each role, or null where something else scales it. */}}
{{- define "splitserve.configured" -}}
{{- dict "prefill" (.Values.prefill).replicas "decode" (.Values.decode).replicas "colocated" (.Values.colocated).replicas | toJson }}
{{- end -}}

{{/* Takes a list of layers of a group's values, and gives JSON. */}}
{{- define "splitserve.inherit" -}}
{{- $values := dict "env" dict "image" dict "podTemplates" list }}
{{- range $layer := compact . }}
  {{- /* An inherited digest would silently win over this layer's own image. */}}
  {{- if or ($layer.image).tag ($layer.image).repository }}{{ $_ := unset $values.image "workerDigest" }}{{ end }}
  {{- $_ := mergeOverwrite $values (omit $layer "env" "podTemplate" | deepCopy) }}
  {{- range $name, $value := $layer.env }}{{ $_ := set $values.env $name $value }}{{ end }}
  {{- $_ := set $values "podTemplates" (append $values.podTemplates $layer.podTemplate) }}
{{- end }}
{{- toJson $values }}
{{- end -}}

{{/* Takes a group's values, and gives JSON: its settings, with those that its pool replaces. */}}
{{- define "splitserve.workerSettings" -}}
{{- $settings := deepCopy .engine }}
{{- range .engine.pools }}
  {{- /* A pool that says how it drafts inherits at most the draft model. */}}
  {{- if or .spec_method .spec_model }}{{ $_ := unset $settings "spec_method" }}{{ end }}
  {{- if has .spec_method (list "none" "ngram" "mtp") }}{{ $_ := unset $settings "spec_model" }}{{ end }}
  {{- range $key, $value := . }}{{ if $value }}{{ $_ := set $settings $key $value }}{{ end }}{{ end }}
{{- end }}
{{- toJson $settings }}
{{- end -}}

{{/* What routers and the controller report: the workers' version, or a digest of several. */}}
{{- define "splitserve.version" -}}
{{- $versions := list }}
{{- range include "splitserve.groups" . | fromJson }}
  {{- if and .count (not .about.is_canary) }}{{ $versions = append $versions .version | uniq }}{{ end }}
{{- end }}
{{- ternary (first $versions) (join "," $versions | sha256sum | trunc 10) (eq (len $versions) 1) }}
{{- end -}}

{{/* Takes (list name pod group's-values), and adds the pod's limits on GPUs and RDMA devices. */}}
{{- define "splitserve.requestDevices" -}}
{{- $name := index . 0 }}{{ $container := first (index . 1).spec.containers }}{{ $values := index . 2 }}
{{- $has_gpu_claim := false }}
{{- range ($container.resources).claims }}{{ if has .name (list "gpu" "gpus") }}{{ $has_gpu_claim = true }}{{ end }}{{ end }}
{{- $devices := dict }}
{{- if and $values.gpus $values.gpuResource (not $has_gpu_claim) }}
  {{- $_ := set $devices $values.gpuResource $values.gpus }}
{{- end }}
{{- with $values.rdmaResource }}
  {{- $_ := set $devices . (ternary $values.engine.tensor_parallel_size $values.rdmaDevices (eq (toString $values.rdmaDevices) "auto")) }}
{{- end }}
{{- range $resource, $count := $devices }}
  {{- range $kind := list "requests" "limits" }}
    {{- $own := dig "resources" $kind $resource $count $container }}
    {{- if ne (int $own) (int $count) }}
      {{- fail (printf "%s has resources.%s.%s: %v, and needs %v: remove it, since gpus and rdmaDevices set the number" $name $kind $resource $own $count) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- include "splitserve.merge" (list $container (dict "resources" (dict "limits" $devices))) }}
{{- end -}}

{{/* Takes (list $ group's-values). It has no fixed port, so several can share a machine's network. */}}
{{- define "splitserve.workerPod" -}}
{{- $ := first . }}{{ $values := last . }}
{{- $pod := list $ $values "shm models cluster" -}}
metadata:
  labels:
    {{- include "splitserve.selector" (list $ "worker") | nindent 4 }}
    splitserve/ranks: {{ int $values.engine.tensor_parallel_size | quote }}
spec:
  {{- include "splitserve.pod" $pod | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ include "splitserve.graceSeconds" $values.engine }}
  containers:
    - name: worker
      {{- include "splitserve.image" (list $ "worker" $values.image) | nindent 6 }}
      {{- /* IPC_LOCK would not do: a process that is not root gets no capability of its container's. */}}
      {{- $memlock := ternary "splitserve-prlimit --pid $$$$ --memlock=unlimited && " "" ($values.unlimitedMemlock | default false) }}
      {{- /* /tmp outlasts a container that crashes. */}}
      command: [sh, -c, "{{ $memlock }}rm -f /tmp/ready && exec splitserve node"]
      env:
        {{- include "splitserve.rayEnv" $ | indent 8 }}
        {{- include "splitserve.wireEnv" $ | indent 8 }}
        {{- include "splitserve.directoryEnv" $ | indent 8 }}
        {{- include "splitserve.hubEnv" $ | indent 8 }}
        {{- $own := dict "device" (ternary "cuda" "cpu" (gt (int $values.gpus) 0)) }}
        {{- include "splitserve.settings" (mergeOverwrite $own $values.engine) | indent 8 }}
      readinessProbe:
        exec: {command: [test, -e, /tmp/ready]}
        periodSeconds: 2
        timeoutSeconds: 10
        failureThreshold: 1
      {{- include "splitserve.container" $pod | nindent 6 }}
{{- end -}}
