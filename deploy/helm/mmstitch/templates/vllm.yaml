{{- define "mmstitch.vllm" -}}
{{- $vllm := .Values.vllm }}
{{- $settings := include "mmstitch.settings" . | fromJson -}}
spec:
  terminationGracePeriodSeconds: 150
  securityContext: {fsGroup: 10001, fsGroupChangePolicy: OnRootMismatch}
  {{- if $vllm.gpus }}
  tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  {{- end }}
  containers:
  - name: vllm
    image: {{ include "mmstitch.image" (list . "mmstitch-vllm") | toJson }}
    command: [vllm, serve]
    args:
    - {{ include "mmstitch.literal" .Values.model }}
    {{- with .Values.revision }}
    - {{ include "mmstitch.literal" (print "--revision=" .) }}
    {{- end }}
    - {{ include "mmstitch.literal" (print "--host=" (include "mmstitch.host" .)) }}
    - --port=8100
    - --enable-scale-out
    - --enable-mm-embeds
    {{- with $vllm.toolCallParser }}
    - --enable-auto-tool-choice
    - {{ include "mmstitch.literal" (print "--tool-call-parser=" .) }}
    {{- end }}
    {{- with $vllm.reasoningParser }}
    - {{ include "mmstitch.literal" (print "--reasoning-parser=" .) }}
    {{- end }}
    - '--limit-mm-per-prompt={"image": 0}'
    {{- if include "mmstitch.hasRedis" . }}
    - >-
      --ec-transfer-config={"ec_connector": "MmstitchConnector", "ec_role": "ec_consumer",
      "ec_connector_module_path": "mmstitch_vllm.connector"}
    {{- end }}
    {{- if gt (int $vllm.gpus) 1 }}
    - --tensor-parallel-size={{ int $vllm.gpus }}
    {{- end }}
    {{- range $vllm.args }}
    - {{ include "mmstitch.literal" (include "mmstitch.settingText" .) }}
    {{- end }}
    env:
    {{- include "mmstitch.redisEnv" . | indent 4 }}
    # Only the connector's settings, so that a change to another restarts no vLLM.
    {{- include "mmstitch.settingsEnv" (pick $settings "max-connector-bytes" "redis-timeout-seconds") | indent 4 }}
    {{- include "mmstitch.secretEnv" (list "VLLM_API_KEY" .Values.secrets.vllmApiKey) | indent 4 }}
    ports:
    - {name: http, containerPort: 8100}
    # Time for the gateways to drop its address, and for its answers to end.
    lifecycle:
      preStop:
        sleep: {seconds: 120}
    startupProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      failureThreshold: 720
    readinessProbe:
      httpGet: {path: /health, port: http}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /health, port: http}
      timeoutSeconds: 10
      failureThreshold: 6
    resources:
      requests: {cpu: "4", memory: 16Gi}
      limits:
        memory: 48Gi
        {{- with $vllm.gpus }}
        nvidia.com/gpu: {{ int . }}
        {{- end }}
    volumeMounts:
    - {name: shm, mountPath: /dev/shm}
  volumes:
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
{{- end -}}

{{- if .Values.vllm.enabled }}
{{- $pod := include "mmstitch.vllm" . | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "vllm") | nindent 2 }}
spec:
  replicas: {{ int .Values.vllm.replicas }}
  minReadySeconds: 35
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels:
      {{- include "mmstitch.selector" (list . "vllm") | nindent 6 }}
  template:
    {{- include "mmstitch.pod" (dict "root" . "component" "vllm" "pod" $pod "loadsModel" true) | nindent 4 }}
---
{{ include "mmstitch.headlessService" (list . "vllm" "http" 8100) }}
---
{{ include "mmstitch.disruptionBudget" (list . "vllm") }}
{{- end }}
