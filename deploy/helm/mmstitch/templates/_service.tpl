{{/*
The Deployment of the gateway, the tokenizer or the encoder, with its headless Service and its
disruption budget. Takes (list $ COMPONENT). The template "mmstitch.COMPONENT" gives what differs.
*/}}
{{- define "mmstitch.service" -}}
{{- $root := first . }}
{{- $component := last . }}
{{- $values := index $root.Values $component }}
{{- $own := include (printf "mmstitch.%s" $component) $root | fromYaml }}
{{- $pod := include "mmstitch.servicePod" (list $root $own) | fromYaml -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "mmstitch.metadata" (dict "root" $root "component" $component) | nindent 2 }}
spec:
  {{- if not $values.autoscaling.enabled }}
  replicas: {{ int $values.replicas }}
  {{- end }}
  {{- /* Longer than cluster DNS keeps an answer, so the gateways know a new pod before the next old one goes. */}}
  minReadySeconds: 35
  {{- /* Longer than the start-up probe allows. */}}
  progressDeadlineSeconds: 1900
  {{- with $own.strategy }}
  strategy: {{ toJson . }}
  {{- end }}
  selector:
    matchLabels:
      {{- include "mmstitch.selector" . | nindent 6 }}
  template:
    {{- include "mmstitch.pod" (dict "root" $root "component" $component "pod" $pod "loadsModel" true) | nindent 4 }}
---
{{ include "mmstitch.headlessService" (list $root $component "grpc" $own.grpcPort) }}
---
{{ include "mmstitch.disruptionBudget" . }}
{{- end }}

{{/* What the three services' pods have in common. Takes (list $ WHAT_DIFFERS). */}}
{{- define "mmstitch.servicePod" -}}
{{- $root := first . }}
{{- $own := last . }}
{{- $settings := include "mmstitch.settings" $root | fromJson }}
{{- $_ := set $settings "model" $root.Values.model }}
{{- $_ := set $settings "revision" $root.Values.revision }}
{{- $_ := set $settings "host" (include "mmstitch.host" $root) }}
{{- $_ := set $settings "monitor-port" "9090" }}
{{- $delay := get $settings "shutdown-delay-seconds" | default 0 }}
{{- $drain := get $settings "drain-seconds" | default 25 -}}
metadata:
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "9090"
spec:
  {{- /* The shutdown delay, the drain, and the encoder's last writes. */}}
  terminationGracePeriodSeconds: {{ addf $delay $drain 15 | ceil | int }}
  securityContext:
    runAsGroup: 10001
    fsGroup: 10001
    {{- /* Or each start would walk every file of the store. */}}
    fsGroupChangePolicy: OnRootMismatch
  topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "mmstitch.releaseSelector" $root | nindent 8 }}
    matchLabelKeys: [app.kubernetes.io/component]
  {{- with $own.tolerations }}
  tolerations: {{ toJson . }}
  {{- end }}
  volumes: {{ toJson $own.volumes }}
  containers:
  - name: service
    image: {{ include "mmstitch.image" (list $root $own.image) | toJson }}
    command: [mmstitch]
    args: {{ toJson $own.args }}
    env: {{ concat (include "mmstitch.settingsEnv" $settings | fromYamlArray) ($own.env | default list) | toJson }}
    ports: {{ append $own.ports (dict "name" "monitor" "containerPort" 9090) | toJson }}
    resources: {{ toJson $own.resources }}
    volumeMounts: {{ toJson $own.volumeMounts }}
    {{- /* The port opens once the model is downloaded and loaded. */}}
    startupProbe:
      httpGet: {path: /healthz, port: monitor}
      periodSeconds: 2
      timeoutSeconds: 2
      failureThreshold: 900
    readinessProbe:
      httpGet: {path: /readyz, port: monitor}
      periodSeconds: 5
      timeoutSeconds: 5
    livenessProbe:
      httpGet: {path: /healthz, port: monitor}
      periodSeconds: 10
      timeoutSeconds: 10
{{- end }}

{{/* Without it, torch starts a thread for each of the node's cores. */}}
{{- define "mmstitch.threadsEnv" }}
- name: OMP_NUM_THREADS
  valueFrom:
    resourceFieldRef: {resource: requests.cpu}
{{- end }}

{{/* The variables with which a tokenizer or an encoder requires mutual TLS. */}}
{{- define "mmstitch.mutualTlsEnv" }}
{{- if .Values.tls.internalSecret }}
- {name: MMSTITCH_TLS_CERT, value: /tls/internal/tls.crt}
- {name: MMSTITCH_TLS_KEY, value: /tls/internal/tls.key}
- {name: MMSTITCH_TLS_CLIENT_CA, value: /tls/internal/ca.crt}
{{- end }}
{{- end }}

{{- define "mmstitch.mutualTlsMount" }}
{{- if .Values.tls.internalSecret }}
- {name: internal-tls, mountPath: /tls/internal, readOnly: true}
{{- end }}
{{- end }}

{{- define "mmstitch.mutualTlsVolume" }}
{{- with .Values.tls.internalSecret }}
- {name: internal-tls, secret: {secretName: {{ toJson . }}}}
{{- end }}
{{- end }}

{{/*
A Service that lists each pod, so that callers choose among them.
Takes (list $ COMPONENT PORT_NAME PORT).
*/}}
{{- define "mmstitch.headlessService" -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "mmstitch.metadata" (dict "root" (first .) "component" (index . 1)) | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "mmstitch.selector" (slice . 0 2) | nindent 4 }}
  ports:
    - {name: {{ index . 2 }}, port: {{ last . }}, targetPort: {{ index . 2 }}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "mmstitch.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "mmstitch.metadata" (dict "root" (first .) "component" (last .)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "mmstitch.selector" . | nindent 6 }}
{{- end }}
