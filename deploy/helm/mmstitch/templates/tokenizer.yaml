{{- define "mmstitch.tokenizer" -}}
{{- $mode := get (include "mmstitch.settings" . | fromJson) "tokenizer-mode" -}}
image: mmstitch
args: [serve, tokenizer, --port=8002]
grpcPort: 8002
ports:
- {name: grpc, containerPort: 8002}
resources:
  {{- /* At start-up, transformers builds the tokenizer in a second process. */}}
  requests: {cpu: 500m, memory: {{ ternary "1Gi" "512Mi" (eq $mode "transformers") }}}
  limits: {memory: 3Gi}
env: {{- include "mmstitch.mutualTlsEnv" . }}
volumeMounts: {{- include "mmstitch.mutualTlsMount" . }}
volumes: {{- include "mmstitch.mutualTlsVolume" . }}
{{- end -}}

{{ include "mmstitch.service" (list . "tokenizer") }}
