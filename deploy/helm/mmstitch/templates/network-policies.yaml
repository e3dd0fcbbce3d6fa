{{- /*
A policy that lets `from` reach `ports` of the components in `to`.
Takes root, name, to, ports, and from: a list in which a component's name stands for its pods.
*/}}
{{- define "mmstitch.allow" }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mmstitch.metadata" (dict "root" .root "component" .name) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mmstitch.releaseSelector" .root | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: {{ toJson .to }}}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range .ports }}
        - port: {{ . }}
        {{- end }}
      {{- with .from }}
      from:
        {{- range . }}
        {{- if kindIs "string" . }}
        - podSelector:
            matchLabels:
              {{- include "mmstitch.selector" (list $.root .) | nindent 14 }}
        {{- else }}
        - {{ toJson . }}
        {{- end }}
        {{- end }}
      {{- end }}
{{- end -}}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $vllm := ternary (list "vllm") $policy.vllm .Values.vllm.enabled }}
{{- $clients := $policy.clients }}
{{- if and $clients .Values.warm.enabled }}
  {{- $clients = append $clients "warm" }}
{{- end -}}
# Nothing reaches the release's pods but what its other policies allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "deny") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "mmstitch.releaseSelector" . | nindent 6 }}
  policyTypes: [Ingress]

{{- include "mmstitch.allow" (dict "root" . "name" "gateway" "from" $clients "to" (list "gateway") "ports" (list 8000 8001)) }}

{{- /* These check no API key, and take a caller's word for its namespace. */}}
{{- include "mmstitch.allow" (dict "root" . "name" "behind-the-gateway" "from" (list "gateway") "to" (list "tokenizer" "encoder" "vllm") "ports" (list 8002 8003 8100)) }}

{{- if .Values.redis.enabled }}
{{- include "mmstitch.allow" (dict "root" . "name" "redis" "from" (prepend $vllm "encoder") "to" (list "redis") "ports" (list 6379)) }}
{{- end }}

{{- if include "mmstitch.hasConnectorPort" . }}
{{- include "mmstitch.allow" (dict "root" . "name" "connector" "from" $vllm "to" (list "encoder") "ports" (list 8004)) }}
{{- end }}

{{- if $policy.monitoring }}
{{- include "mmstitch.allow" (dict "root" . "name" "monitoring" "from" $policy.monitoring "to" (list "gateway" "tokenizer" "encoder") "ports" (list 9090)) }}
{{- end }}
{{- end }}
