{{/* A line for each set of values that contradict each other. The schema checks them one by one. */}}
{{- define "mmstitch.problems" -}}
{{- $v := .Values }}
{{- $secrets := $v.secrets }}
{{- $backend := include "mmstitch.backend" . }}
{{- $settings := include "mmstitch.settings" . | fromJson }}
{{- $hasRedis := include "mmstitch.hasRedis" . }}
{{- $hasStore := or $v.store.url $v.store.volume.enabled }}

{{- if not $v.model }}
model is required: a Hugging Face model name, or a folder
{{- end }}
{{- range $name, $secret := $secrets }}
{{- if and (not $secret.name) (ne $secret.key (kebabcase $name)) }}
secrets.{{ $name }}.key is set, but secrets.{{ $name }}.name is empty
{{- end }}
{{- end }}

{{- /* The language model */}}
{{- if and $v.vllm.enabled $v.vllm.url }}
vllm.enabled runs the chart's vLLM, and vllm.url names yours: set only one
{{- end }}
{{- if and (eq $backend "vllm") (not (or $v.vllm.enabled $v.vllm.url)) }}
backend is vllm, so set vllm.enabled or vllm.url
{{- end }}
{{- if ne $backend "vllm" }}
{{- range $name, $value := dict "vllm.enabled" $v.vllm.enabled "vllm.url" $v.vllm.url "secrets.vllmApiKey" $secrets.vllmApiKey.name }}
{{- if $value }}
{{ $name }} is set, but the backend is {{ $backend }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := pick $v.vllm "args" "toolCallParser" "reasoningParser" }}
{{- if and $value (not $v.vllm.enabled) }}
vllm.{{ $name }} is for the chart's vLLM, but vllm.enabled is false
{{- end }}
{{- end }}
{{- if and $v.networkPolicy.vllm (not $v.vllm.url) }}
networkPolicy.vllm is for your own vLLM, but vllm.url is empty
{{- end }}
{{- if and (eq (get $settings "backend-transport") "connector") (not $hasRedis) }}
settings.backend-transport is connector, which needs redis.enabled or redis.url
{{- end }}

{{- /* Redis and the store */}}
{{- range $name, $value := dict "redis.url" $v.redis.url "secrets.redisUrl" $secrets.redisUrl.name }}
{{- if and $value $v.redis.enabled }}
{{ $name }} names your Redis, so set redis.enabled to false
{{- end }}
{{- end }}
{{- if and $v.redis.url $secrets.redisUrl.name }}
redis.url and secrets.redisUrl both name a Redis: set only one
{{- end }}
{{- if regexMatch "://[^/@]*:[^@]+@|[?&](sentinel_)?password=" $v.redis.url }}
redis.url holds a password, which would show in every pod's spec: use secrets.redisPassword or secrets.redisUrl
{{- end }}
{{- if and $secrets.redisPassword.name (not $hasRedis) }}
secrets.redisPassword is set, but redis.enabled is false and redis.url is empty
{{- end }}
{{- if and $v.redis.enabled (not $secrets.redisPassword.name) (not $v.networkPolicy.enabled) }}
with networkPolicy.enabled false, any pod could write to the chart's Redis: set secrets.redisPassword
{{- end }}
{{- $redisLimit := dig "resources" "limits" "memory" "" $v.redis }}
{{- if and $v.redis.enabled $redisLimit }}
{{- if le (include "mmstitch.quantity" $redisLimit | float64) (mulf $v.redis.memoryGiB 1073741824) }}
redis.resources.limits.memory must be above redis.memoryGiB, or the pod is killed as Redis fills
{{- end }}
{{- end }}
{{- if and $v.store.url $v.store.volume.enabled }}
store.url and store.volume.enabled both name a store: set only one
{{- end }}
{{- if and (eq (get $settings "store-live-traffic") "true") (not $hasStore) }}
settings.store-live-traffic needs store.url or store.volume.enabled
{{- end }}
{{- range $name, $volume := dict "store.volume" $v.store.volume "modelCache.volume" $v.modelCache.volume }}
{{- range $field, $value := pick $volume "existingClaim" "storageClass" }}
{{- if and $value (not $volume.enabled) }}
{{ $name }}.{{ $field }} is set, but {{ $name }}.enabled is false
{{- end }}
{{- end }}
{{- if and $volume.existingClaim $volume.storageClass }}
{{ $name }}.storageClass is for a new claim, but {{ $name }}.existingClaim is set
{{- end }}
{{- end }}

{{- /* Scaling and monitoring */}}
{{- range $component := list "gateway" "tokenizer" "encoder" }}
{{- $scaling := (index $v $component).autoscaling }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{ $component }}.autoscaling.minReplicas is above {{ $component }}.autoscaling.maxReplicas
{{- end }}
{{- end }}
{{- if and $v.encoder.autoscaling.enabled (ge (int $v.encoder.autoscaling.queueTokens) (int (get $settings "max-queue-tokens"))) }}
encoder.autoscaling.queueTokens must be below settings.max-queue-tokens ({{ get $settings "max-queue-tokens" }}), or no queue ever reaches it
{{- end }}
{{- range $name, $isOn := dict "monitoring.podMonitor" $v.monitoring.podMonitor.enabled "encoder.autoscaling" $v.encoder.autoscaling.enabled }}
{{- if and $isOn $v.networkPolicy.enabled (not $v.networkPolicy.monitoring) }}
{{ $name }}.enabled needs the metrics, but networkPolicy.monitoring lets nobody read them
{{- end }}
{{- end }}

{{- /* Warming */}}
{{- if $v.warm.enabled }}
{{- $hasKeys := or $secrets.apiKeys.name $secrets.adminKeys.name }}
{{- if not $v.warm.sources }}
warm.enabled needs warm.sources
{{- end }}
{{- if not (or $hasRedis $hasStore) }}
warm.enabled needs somewhere to write: redis.enabled, redis.url, store.url or store.volume.enabled
{{- end }}
{{- if and $hasKeys (not $secrets.warmKey.name) }}
warm.enabled needs secrets.warmKey, because the gateway has secrets.apiKeys or secrets.adminKeys
{{- end }}
{{- $isOwn := eq $v.warm.namespace (get $settings "namespace" | default "default") }}
{{- if and $v.warm.namespace (not $secrets.adminKeys.name) (or $hasKeys (not $isOwn)) }}
warm.namespace needs secrets.adminKeys, with one of them as secrets.warmKey
{{- end }}
{{- end }}

{{- /* Settings that the chart sets, or that belong in a Secret */}}
{{- range $name, $instead := .Files.Get "files/reserved-settings.yaml" | fromYaml }}
{{- if hasKey $settings $name }}
settings.{{ $name }} cannot be set: {{ $instead }}
{{- end }}
{{- end }}
{{- end }}

{{/* A Kubernetes quantity, such as 500m or 4Gi, as a plain number. */}}
{{- define "mmstitch.quantity" -}}
{{- $text := include "mmstitch.settingText" . }}
{{- $unit := regexFind "[A-Za-z]*$" $text }}
{{- $factors := dict "" 1 "m" 0.001 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $unit $text) (get $factors $unit) }}
{{- end }}

{{/* Fails if a request is above its limit. Takes (list RESOURCES COMPONENT). */}}
{{- define "mmstitch.checkResources" -}}
{{- $component := last . }}
{{- $limits := (first .).limits }}
{{- range $name, $request := (first .).requests }}
  {{- with get $limits $name }}
    {{- if gt (include "mmstitch.quantity" $request | float64) (include "mmstitch.quantity" . | float64) }}
      {{- $path := printf "%s.resources" $component }}
      {{- fail (printf "%s.requests.%s (%v) is above %s.limits.%s (%v): set both" $path $name $request $path $name .) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Fails if a mount names no volume. Takes (list POD_SPEC COMPONENT). */}}
{{- define "mmstitch.checkMounts" -}}
{{- $component := last . }}
{{- $names := list }}
{{- range (first .).volumes }}{{ $names = append $names .name }}{{ end }}
{{- range (first (first .).containers).volumeMounts }}
  {{- if not (has .name $names) }}
    {{- fail (printf "volumeMounts or %s.volumeMounts name %q, which is in neither volumes nor %s.volumes" $component .name $component) }}
  {{- end }}
{{- end }}
{{- end }}
