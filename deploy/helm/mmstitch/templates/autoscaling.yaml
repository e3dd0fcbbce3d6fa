{{- $name := include "mmstitch.name" . }}
{{- range $component := list "gateway" "tokenizer" }}
{{- $scaling := (index $.Values $component).autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "mmstitch.metadata" (dict "root" $ "component" $component) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}-{{ $component }}}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $scaling.cpuPercent }}}
{{- end }}
{{- end }}

{{- $scaling := .Values.encoder.autoscaling }}
{{- if $scaling.enabled }}
{{- $ours := printf "namespace=%q, app_kubernetes_io_instance=%q" .Release.Namespace .Release.Name }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "encoder") | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ $name }}-encoder
  minReplicaCount: {{ int $scaling.minReplicas }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Slowly: a pod that goes takes its memory tier along.
        scaleDown:
          stabilizationWindowSeconds: 600
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ toJson $scaling.prometheusUrl }}
        query: {{ printf "sum(avg_over_time(mmstitch_queue_tokens{%s}[1m]))" $ours | toJson }}
        threshold: "{{ int $scaling.queueTokens }}"
        # Metrics that are absent must not read as an empty queue.
        ignoreNullValues: "false"
{{- end }}
