{{- define "mmstitch.gateway" -}}
{{- $name := include "mmstitch.name" . }}
{{- $backend := include "mmstitch.backend" . }}
{{- $vllmUrl := ternary (printf "http://%s-vllm:8100" $name) .Values.vllm.url .Values.vllm.enabled -}}
{{- if eq $backend "local" }}
image: mmstitch-encoder # the one with torch
resources:
  requests: {cpu: "2", memory: 3Gi}
  limits: {memory: 10Gi}
{{- else }}
image: mmstitch
resources:
  requests: {cpu: "1", memory: 1Gi}
  limits: {memory: 8Gi}
{{- end }}
args:
- serve
- gateway
- --port=8000
- --tokenizer={{ $name }}-tokenizer:8002
- --encoder={{ $name }}-encoder:8003
grpcPort: 8001
ports:
- {name: http, containerPort: 8000}
- {name: grpc, containerPort: 8001}
env:
{{- include "mmstitch.settingsEnv" (dict "backend" $backend "backend-url" $vllmUrl) }}
{{- include "mmstitch.secretEnv" (list "MMSTITCH_API_KEYS" .Values.secrets.apiKeys) }}
{{- include "mmstitch.secretEnv" (list "MMSTITCH_ADMIN_KEYS" .Values.secrets.adminKeys) }}
{{- include "mmstitch.secretEnv" (list "MMSTITCH_BACKEND_API_KEY" .Values.secrets.vllmApiKey) }}
{{- if eq $backend "local" }}
{{- include "mmstitch.threadsEnv" . }}
{{- end }}
{{- if .Values.tls.gatewaySecret }}
- {name: MMSTITCH_TLS_CERT, value: /tls/door/tls.crt}
- {name: MMSTITCH_TLS_KEY, value: /tls/door/tls.key}
{{- end }}
{{- if .Values.tls.internalSecret }}
- {name: MMSTITCH_PEER_TLS_CA, value: /tls/internal/ca.crt}
- {name: MMSTITCH_PEER_TLS_CERT, value: /tls/internal/tls.crt}
- {name: MMSTITCH_PEER_TLS_KEY, value: /tls/internal/tls.key}
{{- end }}
volumeMounts:
{{- include "mmstitch.mutualTlsMount" . }}
{{- if .Values.tls.gatewaySecret }}
- {name: door-tls, mountPath: /tls/door, readOnly: true}
{{- end }}
volumes:
{{- include "mmstitch.mutualTlsVolume" . }}
{{- with .Values.tls.gatewaySecret }}
- {name: door-tls, secret: {secretName: {{ toJson . }}}}
{{- end }}
{{- end -}}

{{ include "mmstitch.service" (list . "gateway") }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "gateway" "name" (include "mmstitch.name" .)) | nindent 2 }}
  {{- with .Values.gateway.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.gateway.service.type }}
  selector:
    {{- include "mmstitch.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - name: grpc
      port: 8001
      targetPort: grpc
      {{- if not .Values.tls.gatewaySecret }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
