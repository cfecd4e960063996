{{/* Checks of one pod. checks.yaml has those of the release as a whole. */}}

{{/* Takes (list name podTemplate container's-name chart's-labels). */}}
{{- define "splitserve.checkPodTemplate" -}}
{{- $name := index . 0 }}{{ $template := index . 1 }}{{ $main := index . 2 }}{{ $labels := index . 3 }}
{{- range $label, $_ := ($template.metadata).labels }}
  {{- if or (hasKey $labels $label) (hasPrefix "splitserve/" $label) }}
    {{- fail (printf "the podTemplate of %s sets the label %s, which the chart finds its pods by: use another label" $name $label) }}
  {{- end }}
{{- end }}
{{- range $container := ($template.spec).containers }}
  {{- range .env }}
    {{- if and (eq $container.name $main) (hasPrefix "SPLITSERVE_" .name) }}
      {{- fail (printf "the podTemplate of %s sets %s: give settings under engine" $name .name) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list name container main-container's-name). */}}
{{- define "splitserve.checkContainer" -}}
{{- $name := index . 0 }}{{ $container := index . 1 }}
{{- if not $container.image }}
  {{- fail (printf "the podTemplate of %s adds the container %s with no image: give it one, or name it %s to change the chart's own" $name $container.name (last .)) }}
{{- end }}
{{- range $resource, $limit := ($container.resources).limits }}
  {{- $request := dig "resources" "requests" $resource $limit $container }}
  {{- if gt (include "splitserve.quantity" $request | float64) (include "splitserve.quantity" $limit | float64) }}
    {{- fail (printf "%s has resources.requests.%s: %v, above resources.limits.%s: %v, in the container %s: lower the request, which may be the chart's default, or raise the limit" $name $resource $request $resource $limit $container.name) }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list pod maxMemory). */}}
{{- define "splitserve.checkDirectory" -}}
{{- $limit := dig "resources" "limits" "memory" "" (first (first .).spec.containers) }}
{{- $most := last . | upper | replace "B" "i" }}
{{- if and $limit (ge (include "splitserve.gib" $most | float64) (include "splitserve.gib" $limit | float64)) }}
  {{- fail (printf "redis.maxMemory is %s, which does not fit in redis.resources.limits.memory: %v: lower the one or raise the other" (last .) $limit) }}
{{- end }}
{{- end -}}

{{/* Takes (list name pod models). */}}
{{- define "splitserve.checkModels" -}}
{{- $name := index . 0 }}{{ $pod := index . 1 }}
{{- $folder := include "splitserve.downloadFolder" (rest .) }}
{{- if and $folder (include "splitserve.place" (list $pod $folder) | fromJson).is_read_only }}
  {{- fail (printf "%s would download the model to %s, which is read-only: make it writable, name a folder in engine.model, or set HF_HUB_OFFLINE in env if the model is there" $name $folder) }}
{{- end }}
{{- $has_one_container := and (eq (len $pod.spec.containers) 1) (not $pod.spec.initContainers) }}
{{- range compact (last .) }}
  {{- $volume := (include "splitserve.place" (list $pod .) | fromJson).volume }}
  {{- if and (eq (get $volume "name") "models") (hasKey $volume "emptyDir") $has_one_container }}
    {{- fail (printf "%s would look for the model %s in an empty volume: set modelCache.existingClaim, or fill /models from an init container" $name .) }}
  {{- end }}
{{- end }}
{{- end -}}

{{/* Takes (list name settings). A part would refuse these only once it had a machine. */}}
{{- define "splitserve.checkSettings" -}}
{{- $name := first . }}{{ $engine := last . }}
{{- $method := $engine.spec_method | default "" }}
{{- if and (has $method (list "draft_model" "eagle3" "medusa")) (not $engine.spec_model) }}
  {{- fail (printf "%s has spec_method: %s: name one in engine.spec_model" $name $method) }}
{{- end }}
{{- if and $engine.spec_model (has $method (list "none" "ngram" "mtp")) }}
  {{- fail (printf "%s has spec_method: %s, which has no use for spec_model: remove one of them" $name $method) }}
{{- end }}
{{- $tokens := mul $engine.kv_blocks ($engine.block_size | default 16) }}
{{- if and $tokens (lt $tokens (int64 $engine.max_model_len)) }}
  {{- fail (printf "%s has kv_blocks for %d tokens, and a max_model_len of %d: raise the one or lower the other" $name $tokens (int64 $engine.max_model_len)) }}
{{- end }}
{{- if and $engine.require_rdma (eq ($engine.transport | default "") "grpc") }}
  {{- fail (printf "%s has require_rdma and transport: grpc, which has no RDMA: remove one of them" $name) }}
{{- end }}
{{- end -}}

{{/* Takes (list name group settings). */}}
{{- define "splitserve.checkDevices" -}}
{{- $name := index . 0 }}{{ $values := (index . 1).values }}{{ $pod := (index . 1).pod }}{{ $engine := index . 2 }}
{{- $container := first $pod.spec.containers }}
{{- $gpus := int $values.gpus }}{{ $ranks := int $engine.tensor_parallel_size }}
{{- if and $gpus (ne $gpus $ranks) }}
  {{- fail (printf "%s has gpus: %d and a tensor-parallel size of %d: set the size under engine, and leave gpus at auto" $name $gpus $ranks) }}
{{- end }}
{{- if and (not $gpus) (eq ($engine.device | default "") "cuda") }}
  {{- fail (printf "%s has gpus: 0 and device: cuda: leave gpus at auto, or remove engine.device" $name) }}
{{- end }}
{{- if eq ($engine.kv_cache_dtype | default "auto") (ternary "int8" "fp8" (gt $gpus 0)) }}
  {{- fail (printf "%s has gpus: %d and kv_cache_dtype: %s; 8-bit KV is fp8 on a GPU, and int8 on the CPU" $name $gpus $engine.kv_cache_dtype) }}
{{- end }}
{{- if and $gpus (regexMatch `:[0-9.]+-cpu(-[0-9a-f]{12})?$` $container.image) }}
  {{- fail (printf "%s has GPUs, and its image %s has no CUDA: run `make images` without DEVICE=cpu, or set gpus: 0" $name $container.image) }}
{{- end }}
{{- $claims := $container.resources.claims | default list }}
{{- if and $values.gpus (not $values.gpuResource) (not $claims) }}
  {{- fail (printf "%s has no gpuResource and no resource claim, so it would get no GPU: set one of them, or gpus: 0" $name) }}
{{- end }}
{{- range $container.env }}
  {{- if and $values.gpus (eq .name "UCX_TLS") .value (not (regexMatch `^\^|\b(all|cuda|cuda_copy)\b` (toString .value))) }}
    {{- fail (printf "%s has GPUs and UCX_TLS: %s, which cannot reach their memory: add cuda_copy, or remove the variable" $name .value) }}
  {{- end }}
{{- end }}
{{- $declared := list }}
{{- range $pod.spec.resourceClaims }}{{ $declared = append $declared .name }}{{ end }}
{{- range $claims }}
  {{- if not (has .name $declared) }}
    {{- fail (printf "%s uses the claim %s: add it to podTemplate.spec.resourceClaims" $name .name) }}
  {{- end }}
{{- end }}

{{- /* Any of these may bring an RDMA device. */}}
{{- $has_rdma := or $claims $container.securityContext.privileged }}
{{- range $resource, $_ := omit $container.resources.limits ($values.gpuResource | default "") }}
  {{- if contains "/" $resource }}{{ $has_rdma = true }}{{ end }}
{{- end }}
{{- range $container.volumeMounts }}{{ if hasPrefix "/dev/infiniband" (.mountPath | default "") }}{{ $has_rdma = true }}{{ end }}{{ end }}
{{- if pick ($pod.metadata.annotations | default dict) "k8s.v1.cni.cncf.io/networks" "networking.gke.io/interfaces" }}{{ $has_rdma = true }}{{ end }}
{{- if and $engine.require_rdma (not $has_rdma) }}
  {{- fail (printf "%s has require_rdma and no RDMA device: set workers.rdmaResource, or give the pod a resource claim" $name) }}
{{- end }}
{{- end -}}

{{/* Takes (list name group settings $). Sizes are in GiB. */}}
{{- define "splitserve.checkTiers" -}}
{{- $name := index . 0 }}{{ $values := (index . 1).values }}{{ $pod := (index . 1).pod }}{{ $engine := index . 2 }}{{ $ := index . 3 }}
{{- $resources := (first $pod.spec.containers).resources }}
{{- $in_memory := dict }}
{{- with float64 $engine.kv_offloading_size }}{{ $_ := set $in_memory "kv_offloading_size" . }}{{ end }}

{{- with $engine.kv_disk_path }}
  {{- $place := include "splitserve.place" (list $pod .) | fromJson }}{{ $volume := $place.volume }}
  {{- $disk := $engine.kv_disk_size | default 16 | float64 }}
  {{- if $place.is_read_only }}
    {{- fail (printf "%s has kv_disk_path: %s, on the read-only %s: mount a writable volume there with volumes and volumeMounts, or use a folder in /tmp" $name . (ternary "root" (print "volume " $volume.name) (empty $volume))) }}
  {{- end }}
  {{- $sizes := dict }}
  {{- $_ := set $sizes (printf "the sizeLimit of the volume %v" $volume.name) ($volume.emptyDir).sizeLimit }}
  {{- $_ := set $sizes (printf "the storage of the volume %v" $volume.name) (dig "ephemeral" "volumeClaimTemplate" "spec" "resources" "requests" "storage" "" $volume) }}
  {{- if eq (dig "persistentVolumeClaim" "claimName" "" $volume) (print (include "splitserve.name" $) "-models") }}
    {{- if not $.Values.modelCache.existingClaim }}{{ $_ := set $sizes "modelCache.size" $.Values.modelCache.size }}{{ end }}
  {{- end }}
  {{- if $place.is_ephemeral }}{{ $_ := set $sizes "resources.limits.ephemeral-storage" (get $resources.limits "ephemeral-storage") }}{{ end }}
  {{- range $what, $size := $sizes }}
    {{- if and $size (gt $disk (include "splitserve.gib" ($size | default 0) | float64)) }}
      {{- fail (printf "%s has kv_disk_size: %v (GiB), and %s is %v: lower the one or raise the other" $name $disk $what $size) }}
    {{- end }}
  {{- end }}
  {{- if and $place.is_memory (ne $volume.name "shm") }}{{ $_ := set $in_memory "kv_disk_size on a volume in memory" $disk }}{{ end }}
  {{- if and $place.is_memory (eq $volume.name "shm") }}{{ $_ := set $in_memory "shmSize" 0.0 }}{{ end }}
{{- end }}

{{- $kind := ternary "limits" "requests" (hasKey $resources.limits "memory") }}
{{- $memory := dig $kind "memory" "" $resources }}
{{- if and $in_memory $memory }}
  {{- $room := include "splitserve.gib" $memory | float64 }}
  {{- with dig "volume" "emptyDir" "sizeLimit" "" (include "splitserve.place" (list $pod "/dev/shm") | fromJson) }}
    {{- $_ := set $in_memory "shmSize" (include "splitserve.gib" . | float64) }}
  {{- end }}
  {{- if and (not $values.gpus) (not $engine.kv_blocks) }}
    {{- $_ := set $in_memory "the KV pool by cpu_memory_utilization" (mulf $room ($engine.cpu_memory_utilization | default 0.25)) }}
  {{- end }}
  {{- $total := 0.0 }}{{ $terms := list }}
  {{- range $what, $gib := $in_memory }}{{ $total = addf $total $gib }}{{ $terms = append $terms (printf "%v for %s" (round $gib 2) $what) }}{{ end }}
  {{- if ge $total $room }}
    {{- fail (printf "%s needs more than %v GiB of memory (%s), and resources.%s.memory is %v: lower those, or raise the memory" $name (round $total 2) (join ", " $terms) $kind $memory) }}
  {{- end }}
{{- end }}
{{- end -}}
