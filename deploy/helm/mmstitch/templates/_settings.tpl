{{/* What runs the language model: vllm, local or none. */}}
{{- define "mmstitch.backend" -}}
{{- if ne .Values.backend "auto" }}{{ .Values.backend }}
{{- else if or .Values.vllm.enabled .Values.vllm.url }}vllm
{{- else }}local
{{- end }}
{{- end }}

{{/* Not empty if there is a Redis, the chart's or the user's. */}}
{{- define "mmstitch.hasRedis" -}}
{{- if or .Values.redis.enabled .Values.redis.url .Values.secrets.redisUrl.name }}true{{ end }}
{{- end }}

{{/* Not empty if vLLM's connector can fetch from the encoders. With TLS they open no such port. */}}
{{- define "mmstitch.hasConnectorPort" -}}
{{- $policy := .Values.networkPolicy -}}
{{- $theirsMayConnect := and .Values.vllm.url (or $policy.vllm (not $policy.enabled)) -}}
{{- $hasCaller := or .Values.vllm.enabled $theirsMayConnect -}}
{{- if and $hasCaller (include "mmstitch.hasRedis" .) (not .Values.tls.internalSecret) }}true{{ end }}
{{- end }}

{{/* A setting's value as its variable's text. */}}
{{- define "mmstitch.settingText" -}}
{{- if kindIs "string" . }}{{ . }}
{{- else if kindIs "slice" . }}{{ join "," . }}
{{- else if kindIs "map" . }}
  {{- $pairs := list }}
  {{- range $name, $value := . }}
    {{- $pairs = append $pairs (printf "%s=%s" $name (include "mmstitch.settingText" $value)) }}
  {{- end }}
  {{- join "," $pairs }}
{{- else }}
  {{- /* Printed as it is, a million would be 1e+06. */}}
  {{- toJson . }}
{{- end }}
{{- end }}

{{/* The `settings` over those that the chart chooses, as a map from a flag's name to its text. */}}
{{- define "mmstitch.settings" -}}
{{- $backend := include "mmstitch.backend" . }}
{{- $texts := dict }}
{{- /* On a CPU, what it works off in a minute or two. */}}
{{- $_ := set $texts "max-queue-tokens" (ternary "131072" "2097152" (empty .Values.encoder.gpus)) }}
{{- if eq $backend "local" }}
  {{- $_ := set $texts "max-generations" "8" }}
{{- else if eq $backend "vllm" }}
  {{- /* The token IDs that vLLM's own routes give. */}}
  {{- $_ := set $texts "tokenizer-mode" "transformers" }}
{{- end }}
{{- range $name, $value := .Values.settings }}
  {{- if not (kindIs "invalid" $value) }}
    {{- $_ := set $texts $name (include "mmstitch.settingText" $value) }}
  {{- end }}
{{- end }}
{{- toJson $texts }}
{{- end }}

{{/* The address that every server listens on. */}}
{{- define "mmstitch.host" -}}
{{ .Values.settings.host | default "0.0.0.0" }}
{{- end }}

{{/* A map from flags' names to their texts, as items of a container's `env`. */}}
{{- define "mmstitch.settingsEnv" -}}
{{- range $name, $text := . }}
{{- if $text }}
- name: MMSTITCH_{{ $name | upper | replace "-" "_" }}
  value: {{ include "mmstitch.literal" $text }}
{{- end }}
{{- end }}
{{- end }}

{{/* A variable from one of `secrets`, if that has a name. Takes (list VARIABLE SECRET). */}}
{{- define "mmstitch.secretEnv" -}}
{{- if (last .).name }}
- name: {{ first . }}
  valueFrom:
    secretKeyRef: {{ toJson (last .) }}
{{- end }}
{{- end }}

{{/* The variables that lead the encoders and the connector to Redis. */}}
{{- define "mmstitch.redisEnv" -}}
{{- $ours := printf "redis://%s-redis:6379" (include "mmstitch.name" .) }}
{{- include "mmstitch.settingsEnv" (dict "redis-url" (ternary $ours .Values.redis.url .Values.redis.enabled)) }}
{{- include "mmstitch.secretEnv" (list "MMSTITCH_REDIS_URL" .Values.secrets.redisUrl) }}
{{- include "mmstitch.secretEnv" (list "MMSTITCH_REDIS_PASSWORD" .Values.secrets.redisPassword) }}
{{- end }}
