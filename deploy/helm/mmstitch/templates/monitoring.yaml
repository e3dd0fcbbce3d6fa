{{- $monitoring := .Values.monitoring }}
{{- if $monitoring.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "monitoring" "name" (include "mmstitch.name" .) "labels" $monitoring.podMonitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "mmstitch.releaseSelector" . | nindent 6 }}
  # The encoders' autoscaling tells releases apart by it.
  podTargetLabels: [app.kubernetes.io/instance]
  podMetricsEndpoints:
    - {port: monitor, interval: {{ toJson $monitoring.podMonitor.interval }}}
{{- end }}

{{- if $monitoring.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "alerts" "labels" $monitoring.alerts.labels) | nindent 2 }}
spec:
  {{- include "mmstitch.linkedFile" (list . "files/alerts.yaml") | nindent 2 }}
{{- end }}

{{- if $monitoring.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "dashboard" "labels" $monitoring.dashboard.labels) | nindent 2 }}
data:
  mmstitch.json: {{ include "mmstitch.linkedFile" (list . "files/dashboard.json") | toJson }}
{{- end }}

{{- /* A file of deploy/monitoring, to which the chart has a link. Takes (list $ PATH). */}}
{{- define "mmstitch.linkedFile" -}}
{{- $text := (first .).Files.Get (last .) }}
{{- if hasPrefix "../" $text }}
  {{- fail (printf "%s is not a symbolic link in this clone: clone with `git -c core.symlinks=true`" (last .)) }}
{{- end }}
{{- $text }}
{{- end }}
