{{- define "mmstitch.encoder" -}}
{{- $volume := .Values.store.volume -}}
image: mmstitch-encoder
args: [serve, encoder, --port=8003]
grpcPort: 8003
ports:
- {name: grpc, containerPort: 8003}
{{- if include "mmstitch.hasConnectorPort" . }}
- {name: connector, containerPort: 8004}
{{- end }}
{{- if .Values.encoder.gpus }}
# A rollout must not wait for a spare GPU.
strategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
tolerations:
- {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
resources:
  # Decoding runs on the CPU, and is what keeps a GPU fed.
  requests: {cpu: "6", memory: 8Gi}
  limits: {memory: 21Gi, nvidia.com/gpu: 1}
{{- else }}
resources:
  requests: {cpu: "2", memory: 4Gi}
  limits: {memory: 17Gi}
{{- end }}
env:
{{- include "mmstitch.threadsEnv" . }}
{{- include "mmstitch.redisEnv" . }}
{{- include "mmstitch.mutualTlsEnv" . }}
{{- include "mmstitch.settingsEnv" (dict "store-url" (ternary "/store" .Values.store.url $volume.enabled)) }}
{{- if .Values.encoder.gpus }}
- {name: MMSTITCH_DEVICE, value: cuda}
{{- end }}
{{- if include "mmstitch.hasConnectorPort" . }}
- {name: MMSTITCH_CONNECTOR_PORT, value: "8004"}
{{- end }}
volumeMounts:
{{- include "mmstitch.mutualTlsMount" . }}
{{- if $volume.enabled }}
- {name: store, mountPath: /store}
{{- end }}
volumes:
{{- include "mmstitch.mutualTlsVolume" . }}
{{- if $volume.enabled }}
- name: store
  persistentVolumeClaim:
    claimName: {{ $volume.existingClaim | default (printf "%s-store" (include "mmstitch.name" .)) | toJson }}
{{- end }}
{{- end -}}

{{ include "mmstitch.service" (list . "encoder") }}
