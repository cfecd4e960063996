{{/* Takes a Kubernetes quantity, such as 2Gi, 500m or 1e9, and gives a number for `float64`. */}}
{{- define "splitserve.quantity" -}}
{{- $units := dict "" 1 "n" 1e-9 "u" 1e-6 "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "P" 1e15 "E" 1e18 }}
{{- $bytes := 1 }}
{{- range list "Ki" "Mi" "Gi" "Ti" "Pi" "Ei" }}{{ $bytes = mul $bytes 1024 }}{{ $_ := set $units . $bytes }}{{ end }}
{{- $unit := regexFind "[A-Za-z]*$" (toString .) }}
{{- if not (hasKey $units $unit) }}
  {{- fail (printf "%v is not a Kubernetes quantity: write it as 500m, 2G or 2Gi" .) }}
{{- end }}
{{- mulf (toString . | trimSuffix $unit | float64) (get $units $unit) }}
{{- end -}}

{{/* Takes a quantity of bytes, and gives its GiB for `float64`. */}}
{{- define "splitserve.gib" -}}
{{ divf (include "splitserve.quantity" .) 1073741824 }}
{{- end -}}

{{/*
Takes (list pod path), and gives JSON about the place of that path in the first container: its
`volume`, if any, `is_read_only`, `is_memory`, and `is_ephemeral` for the machine's own disk.
*/}}
{{- define "splitserve.place" -}}
{{- $spec := (first .).spec }}{{ $container := first $spec.containers }}
{{- /* /tmp is the image's home and working folder. */}}
{{- $path := regexReplaceAll "^~" (last .) "/tmp" }}
{{- $path = ternary $path (print "/tmp/" $path) (isAbs $path) | clean }}
{{- $mount := dict "mountPath" "" }}
{{- range $container.volumeMounts }}
  {{- $at := clean (.mountPath | default "") }}
  {{- if and (hasPrefix (print $at "/") (print $path "/")) (gt (len $at) (len $mount.mountPath)) }}{{ $mount = . }}{{ end }}
{{- end }}
{{- $volume := dict }}
{{- range $spec.volumes }}{{ if eq .name (get $mount "name") }}{{ $volume = . }}{{ end }}{{ end }}
{{- $is_read_only := ternary $mount.readOnly $container.securityContext.readOnlyRootFilesystem (hasKey $mount "name") }}
{{- range $kind, $source := omit $volume "name" }}
  {{- if or $source.readOnly (has $kind (list "configMap" "secret" "projected" "downwardAPI" "image")) }}{{ $is_read_only = true }}{{ end }}
{{- end }}
{{- $is_memory := eq (dig "emptyDir" "medium" "" $volume) "Memory" }}
{{- $is_ephemeral := and (or (not $volume) (hasKey $volume "emptyDir")) (not $is_memory) (not $is_read_only) }}
{{- dict "volume" $volume "is_read_only" $is_read_only "is_memory" $is_memory "is_ephemeral" $is_ephemeral | toJson }}
{{- end -}}

{{/* Takes (list pod models), and gives the folder that it downloads to, or nothing. */}}
{{- define "splitserve.downloadFolder" -}}
{{- $env := dict }}
{{- range (first (first .).spec.containers).env }}{{ $_ := set $env .name .value }}{{ end }}
{{- $is_offline := has (lower ($env.HF_HUB_OFFLINE | default "")) (list "1" "true" "yes" "on") }}
{{- $from_hub := list }}
{{- range compact (last .) }}{{ if not (regexMatch "^[/.~]" .) }}{{ $from_hub = append $from_hub . }}{{ end }}{{ end }}
{{- if and $from_hub (not $is_offline) }}{{ $env.HF_HUB_CACHE | default $env.HF_HOME | default "" }}{{ end }}
{{- end -}}

{{/*
Takes (list pod downloadSize settings), and adds a request for what the pod will write to its
machine's disk. A request or a limit of the user's own stands.
*/}}
{{- define "splitserve.requestStorage" -}}
{{- $pod := index . 0 }}{{ $engine := index . 2 }}
{{- $gib := 0.0 }}
{{- $folder := include "splitserve.downloadFolder" (list $pod (list $engine.model $engine.spec_model)) }}
{{- if and $folder (include "splitserve.place" (list $pod $folder) | fromJson).is_ephemeral }}
  {{- $gib = include "splitserve.gib" (index . 1 | default 0) | float64 }}
{{- end }}
{{- if and $engine.kv_disk_path (include "splitserve.place" (list $pod $engine.kv_disk_path) | fromJson).is_ephemeral }}
  {{- $gib = addf $gib ($engine.kv_disk_size | default 16) }}
{{- end }}
{{- $container := first $pod.spec.containers }}
{{- $own := or (dig "resources" "requests" "ephemeral-storage" "" $container) (dig "resources" "limits" "ephemeral-storage" "" $container) }}
{{- if and $gib (not $own) }}
  {{- $request := dict "ephemeral-storage" (printf "%dMi" (mulf $gib 1024 | ceil | int64)) }}
  {{- include "splitserve.merge" (list $container (dict "resources" (dict "requests" $request))) }}
{{- end }}
{{- end -}}
