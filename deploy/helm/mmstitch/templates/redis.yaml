{{- define "mmstitch.redis" -}}
{{- $gib := int .Values.redis.memoryGiB }}
{{- $password := .Values.secrets.redisPassword -}}
spec:
  securityContext: {runAsUser: 999}
  containers:
  - name: redis
    image: redis:7.4-alpine
    {{- if $password.name }}
    # Like the services, it drops the newline that a password from a file ends in.
    command: [sh, -c, 'exec "$0" "$@" --requirepass "`printf %s "$REDISCLI_AUTH"`"', redis-server]
    env:
    {{- include "mmstitch.secretEnv" (list "REDISCLI_AUTH" $password) | indent 4 }}
    {{- else }}
    command: [redis-server]
    {{- end }}
    args: [
      --bind, {{ include "mmstitch.literal" (include "mmstitch.host" .) }}, --port, "6379",
      --save, "", --appendonly, "no",
      --maxmemory, {{ $gib }}gb, --maxmemory-policy, allkeys-lru,
      {{- if not $password.name }}
      # Without a password, protected mode would refuse every other pod.
      --protected-mode, "no",
      {{- end }}
    ]
    ports:
    - {name: redis, containerPort: 6379}
    startupProbe:
      tcpSocket: {port: redis}
      periodSeconds: 1
      failureThreshold: 60
    readinessProbe:
      tcpSocket: {port: redis}
      periodSeconds: 5
    livenessProbe:
      tcpSocket: {port: redis}
    resources:
      requests: {cpu: 500m, memory: {{ $gib }}Gi}
      # Half as much again as maxmemory, for the buffers of large reads and writes.
      limits: {memory: {{ mulf $gib 1.5 | ceil | int }}Gi}
{{- end -}}

{{- if .Values.redis.enabled }}
{{- $pod := include "mmstitch.redis" . | fromYaml -}}
# One pod, without persistence. While it is away, requests go on and cost more encodes.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "mmstitch.selector" (list . "redis") | nindent 6 }}
  template:
    {{- include "mmstitch.pod" (dict "root" . "component" "redis" "pod" $pod "loadsModel" false) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "mmstitch.metadata" (dict "root" . "component" "redis") | nindent 2 }}
spec:
  selector:
    {{- include "mmstitch.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
{{ include "mmstitch.disruptionBudget" (list . "redis") }}
{{- end }}
