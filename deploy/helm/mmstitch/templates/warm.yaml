{{- define "mmstitch.warm" -}}
{{- $warm := .Values.warm }}
{{- $gateway := printf "%s-gateway" (include "mmstitch.name" .) }}
{{- $settings := pick (include "mmstitch.settings" . | fromJson) "max-image-bytes" "max-video-bytes" }}
{{- $_ := set $settings "gateway" (printf "%s:8001" $gateway) }}
{{- $_ := set $settings "namespace" $warm.namespace -}}
spec:
  restartPolicy: Never
  # The Job starts with the services, which may take long to load the model. Until a gateway is
  # ready, its Service's name has no address.
  initContainers:
  - name: wait-for-gateway
    command: [timeout]
    args: [2h, bash, -c, 'until : </dev/tcp/{{ $gateway }}/8001; do sleep 2; done']
  containers:
  - name: warm
    image: {{ include "mmstitch.image" (list . "mmstitch") | toJson }}
    command: [mmstitch]
    args:
    - warm
    - --json
    - --shard=$(SHARD)/{{ int $warm.shards }}
    {{- range concat $warm.args (list "--") $warm.sources }}
    - {{ include "mmstitch.literal" (include "mmstitch.settingText" .) }}
    {{- end }}
    env:
    - name: SHARD
      valueFrom:
        fieldRef:
          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
    {{- include "mmstitch.settingsEnv" $settings | indent 4 }}
    {{- include "mmstitch.secretEnv" (list "MMSTITCH_API_KEY" .Values.secrets.warmKey) | indent 4 }}
    {{- if .Values.tls.gatewaySecret }}
    - {name: MMSTITCH_GATEWAY_TLS_CA, value: /tls/door/ca.crt}
    {{- end }}
    resources:
      requests: {cpu: 500m, memory: 512Mi}
      limits: {memory: 2Gi}
    volumeMounts:
    - {name: tmp, mountPath: /tmp}
    {{- if .Values.tls.gatewaySecret }}
    - {name: door-tls, mountPath: /tls/door, readOnly: true}
    {{- end }}
  volumes:
  - {name: tmp, emptyDir: {}}
  {{- with .Values.tls.gatewaySecret }}
  # Only the authority, not the gateway's key. A public certificate's Secret has none.
  - name: door-tls
    secret:
      secretName: {{ toJson . }}
      items: [{key: ca.crt, path: ca.crt}]
      optional: true
  {{- end }}
{{- end -}}

{{- if .Values.warm.enabled }}
{{- $pod := include "mmstitch.warm" . | fromYaml }}
{{- $template := include "mmstitch.pod" (dict "root" . "component" "warm" "pod" $pod "loadsModel" false) }}
{{- /* A Job cannot be changed, so one that differs has another name, and replaces the old one. */}}
{{- $name := printf "%s-warm-%s" (include "mmstitch.name" .) (sha256sum $template | trunc 8) -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "warm" "name" $name) | nindent 2 }}
spec:
  completions: {{ int .Values.warm.shards }}
  parallelism: {{ int .Values.warm.shards }}
  completionMode: Indexed
  backoffLimitPerIndex: 2
  template:
    {{- $template | nindent 4 }}
{{- end }}
