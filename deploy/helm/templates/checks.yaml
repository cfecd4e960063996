{{- /* What a schema cannot say. The controller checks the rest as it starts. */ -}}
{{- $engine := .Values.engine }}
{{- $groups := include "splitserve.groups" . | fromJson }}

{{- if regexMatch `^[0-9]|\.` (include "splitserve.name" .) }}
{{- fail (printf "the release's name is %s, and no Service's name may start with a digit or have a dot: choose another" .Release.Name) }}
{{- end }}

{{- $generators := 0 }}
{{- range $groups }}
{{- if not (or .about.is_canary (eq .about.role "prefill")) }}{{ $generators = add $generators .count }}{{ end }}
{{- end }}
{{- if not $generators }}
{{- fail "no worker could generate: set decode.replicas or colocated.replicas to 1 or more" }}
{{- end }}

{{- $cache := .Values.modelCache }}
{{- if and $cache.download $cache.readOnly }}
{{- fail "modelCache.download cannot write to a volume that is modelCache.readOnly: turn one of them off" }}
{{- end }}
{{- if and $cache.readOnly (not $cache.existingClaim) }}
{{- fail "modelCache.readOnly needs a volume that already holds the model: set modelCache.existingClaim" }}
{{- end }}
{{- if and $cache.download (not (or $cache.enabled $cache.existingClaim)) }}
{{- fail "modelCache.download needs a volume: set modelCache.enabled or modelCache.existingClaim" }}
{{- end }}

{{- $first := dict }}
{{- range $name, $group := $groups }}
{{- if $group.count }}
{{- $its := include "splitserve.workerSettings" $group.values | fromJson }}
{{- include "splitserve.checkSettings" (list $name $group.values.engine) }}
{{- include "splitserve.checkSettings" (list $name $its) }}
{{- include "splitserve.checkDevices" (list $name $group $its) }}
{{- include "splitserve.checkTiers" (list $name $group $its $) }}
{{- include "splitserve.checkModels" (list $name $group.pod (list $its.model $its.spec_model)) }}
{{- /* A canary pairs only with canaries. */}}
{{- $track := toString $group.about.is_canary }}
{{- if not (hasKey $first $track) }}{{ $_ := set $first $track (dict "name" $name "engine" $its) }}{{ end }}
{{- $other := get $first $track }}
{{- range $key, $default := dict "quantization" "none" "kv_cache_dtype" "auto" }}
{{- if ne (get $its $key | default $default) (get $other.engine $key | default $default) }}
{{- fail (printf "%s and %s differ in %s, so they could share no blocks: set it for both, under engine" $other.name $name $key) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Routers and the controller check these as a worker would, without what the groups override. */}}
{{- include "splitserve.checkSettings" (list "engine" $engine) }}
{{- range $name, $pool := $engine.pools }}
{{- $its := include "splitserve.workerSettings" (dict "engine" (set (deepCopy $engine) "pools" (dict $name $pool))) | fromJson }}
{{- include "splitserve.checkSettings" (list (print "engine.pools." $name) $its) }}
{{- end }}

{{- range $role, $count := include "splitserve.configured" . | fromJson }}
{{- if and $engine.autoscale (kindIs "invalid" $count) }}
{{- fail (printf "%s.replicas is null, for another autoscaler, and engine.autoscale is on too: give a number, or turn it off" $role) }}
{{- end }}
{{- end }}
{{- if eq (int $engine.min_workers) 1 }}
{{- fail "engine.min_workers is 1, and each side keeps a worker: the least is 2" }}
{{- end }}
{{- $total := add $groups.prefill.count $groups.decode.count }}
{{- if or (lt $total (int ($engine.min_workers | default $total))) (gt $total (int ($engine.max_workers | default $total))) }}
{{- fail (printf "prefill.replicas + decode.replicas is %d, which is not within engine.min_workers and engine.max_workers" $total) }}
{{- end }}
{{- if and (or $engine.autoscale $engine.autoscale_dry_run) (not (and $groups.prefill.count $groups.decode.count)) }}
{{- fail "the autoscaler needs prefill.replicas and decode.replicas of 1 or more" }}
{{- end }}
{{- $rollout := .Values.rollout }}
{{- if not (or (toString $rollout.maxSurge | trimSuffix "%" | atoi) (toString $rollout.maxUnavailable | trimSuffix "%" | atoi)) }}
{{- fail "rollout.maxSurge and rollout.maxUnavailable are both 0, so no pod could be replaced: with no spare GPU, set maxUnavailable to 1" }}
{{- end }}

{{- range $name, $_ := .Values.pools }}
{{- if not (hasKey ($engine.pools | default dict) $name) }}
{{- fail (printf "pools.%s is not among engine.pools" $name) }}
{{- end }}
{{- end }}
{{- range $name, $pool := $engine.pools }}
{{- if has $name (list "prefill" "decode" "colocated" "worker") }}
{{- fail (printf "engine.pools.%s: that name is taken; choose another" $name) }}
{{- else if hasSuffix "-" $name }}
{{- fail (printf "engine.pools.%s: a Deployment's name cannot end with a dash; choose another" $name) }}
{{- else if not (or $pool.shapes $pool.min_prompt_tokens) }}
{{- fail (printf "engine.pools.%s needs shapes or min_prompt_tokens" $name) }}
{{- end }}
{{- end }}
{{- if and (float64 .Values.canary.share) (not .Values.canary.decode.replicas) }}
{{- fail "canary.share is set, so canary.decode.replicas must be 1 or more" }}
{{- end }}

{{- if and .Values.router.autoscaling.enabled (gt (int .Values.router.replicas) (int .Values.router.autoscaling.maxReplicas)) }}
{{- fail "router.replicas is above router.autoscaling.maxReplicas" }}
{{- end }}
{{- $service := .Values.router.service }}
{{- if eq (int $service.grpcPort) (int $service.httpPort) }}
{{- fail (printf "router.service.grpcPort and httpPort are both %v: give each its own" $service.httpPort) }}
{{- end }}
{{- if and (eq (len ($service.ipFamilies | default list)) 2) (not (contains "DualStack" ($service.ipFamilyPolicy | default ""))) }}
{{- fail "router.service.ipFamilies has two families: set router.service.ipFamilyPolicy to PreferDualStack or RequireDualStack" }}
{{- end }}

{{- $http := .Values.httpRoute }}{{ $grpc := .Values.grpcRoute }}
{{- range $name, $route := dict "httpRoute" $http "grpcRoute" $grpc }}
{{- if and $route.enabled (not $route.parentRefs) }}
{{- fail (printf "%s is enabled and belongs to no Gateway: name one in %s.parentRefs" $name $name) }}
{{- end }}
{{- end }}
{{- if and $http.enabled $grpc.enabled (deepEqual $http.parentRefs $grpc.parentRefs) }}
{{- $hosts := concat ($http.hostnames | default list) ($grpc.hostnames | default list) }}
{{- if not (and $http.hostnames $grpc.hostnames (eq (len $hosts) (len (uniq $hosts)))) }}
{{- fail "httpRoute and grpcRoute share a listener and a host, so the Gateway would accept only one: give them different hostnames, or different sectionNames in parentRefs" }}
{{- end }}
{{- end }}
{{- if and .Values.inferencePool.enabled (not .Values.inferencePool.endpointPickerRef.name) }}
{{- fail "inferencePool is enabled and has no endpoint picker: name its Service in inferencePool.endpointPickerRef.name" }}
{{- end }}
