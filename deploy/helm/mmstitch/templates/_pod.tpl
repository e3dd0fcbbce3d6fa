{{/*
A pod's template: what a component's own file says, with what all pods share and the user's values.
Takes root; component; pod, a template with one container; and loadsModel.
*/}}
{{- define "mmstitch.pod" -}}
{{- $values := .root.Values }}
{{- $own := index $values .component }}
{{- $shared := ternary $values dict .loadsModel }}
{{- $spec := .pod.spec }}
{{- $container := first $spec.containers }}
{{- if .loadsModel }}
  {{- $models := include "mmstitch.models" .root | fromYaml }}
  {{- $_ := set $container "env" (concat ($container.env | default list) $models.env) }}
  {{- $_ := set $container "volumeMounts" (concat $models.volumeMounts ($container.volumeMounts | default list)) }}
  {{- $_ := set $spec "volumes" (concat $models.volumes ($spec.volumes | default list)) }}
{{- end }}

{{- $_ := include "mmstitch.overlay" (list $container "env" "name" $shared $own) }}
{{- $_ := include "mmstitch.overlay" (list $container "volumeMounts" "mountPath" $shared $own) }}
{{- $_ := include "mmstitch.overlay" (list $spec "volumes" "name" $shared $own) }}
{{- $_ := include "mmstitch.overlayResources" (list $container.resources $own .component) }}
{{- $_ := mergeOverwrite $container (pick $own "image" "envFrom") }}
{{- $_ := mergeOverwrite $spec (pick $own "nodeSelector" "affinity" "priorityClassName" "runtimeClassName" "serviceAccountName") }}
{{- with concat ($spec.tolerations | default list) ($own.tolerations | default list) }}
  {{- $_ := set $spec "tolerations" . }}
{{- end }}
{{- range $values.image.pullSecrets }}
  {{- $_ := set $spec "imagePullSecrets" (append ($spec.imagePullSecrets | default list) (dict "name" .)) }}
{{- end }}
{{- $_ := include "mmstitch.checkMounts" (list $spec .component) }}

{{- $common := include "mmstitch.everyPod" .root | fromYaml }}
{{- $_ := merge $spec $common.spec }}
{{- $_ := set $spec "automountServiceAccountToken" false }}
{{- /* They would set variables such as MMSTITCH_REDIS_PORT, which are in our settings' space. */}}
{{- $_ := set $spec "enableServiceLinks" false }}
{{- range concat $spec.containers ($spec.initContainers | default list) }}
  {{- $_ := merge . $common.container (pick $container "image" "resources") }}
{{- end }}

{{- $selector := include "mmstitch.selector" (list .root .component) | fromYaml -}}
metadata:
  labels:
    {{- merge $selector ($own.podLabels | default dict) | toYaml | nindent 4 }}
  {{- with mergeOverwrite (dig "metadata" "annotations" dict .pod) ($own.podAnnotations | default dict) }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}

{{/* What the restricted Pod Security level asks for, and a read-only file system. */}}
{{- define "mmstitch.everyPod" -}}
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    seccompProfile: {type: RuntimeDefault}
container:
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
{{- end }}

{{/* What a pod needs to download the model. */}}
{{- define "mmstitch.models" -}}
env:
- {name: HF_HOME, value: /models}
{{- include "mmstitch.secretEnv" (list "HF_TOKEN" .Values.secrets.hfToken) }}
volumeMounts:
- {name: models, mountPath: /models}
- {name: tmp, mountPath: /tmp}
volumes:
- name: models
  {{- with .Values.modelCache.volume }}
  {{- if .enabled }}
  persistentVolumeClaim:
    claimName: {{ .existingClaim | default (printf "%s-models" (include "mmstitch.name" $)) | toJson }}
  {{- else }}
  emptyDir: {}
  {{- end }}
  {{- end }}
- {name: tmp, emptyDir: {}}
{{- end }}

{{/*
Adds the user's items to one of our lists, in place. An item replaces an earlier one with its key.
Takes (list TARGET FIELD KEY SHARED_VALUES OWN_VALUES).
*/}}
{{- define "mmstitch.overlay" -}}
{{- $target := index . 0 }}
{{- $field := index . 1 }}
{{- $key := index . 2 }}
{{- range $values := slice . 3 }}
  {{- range $new := get $values $field | default list }}
    {{- $kept := list }}
    {{- range get $target $field | default list }}
      {{- if ne (get . $key) (get $new $key) }}{{ $kept = append $kept . }}{{ end }}
    {{- end }}
    {{- $_ := set $target $field (append $kept $new) }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Lays the user's figures over ours, in place. Takes (list RESOURCES OWN_VALUES COMPONENT). */}}
{{- define "mmstitch.overlayResources" -}}
{{- $resources := first . }}
{{- range $kind, $figures := (index . 1).resources }}
  {{- range $name, $figure := $figures }}
    {{- $_ := set (get $resources $kind) $name $figure }}
  {{- end }}
{{- end }}
{{- $_ := include "mmstitch.checkResources" (list $resources (last .)) }}
{{- end }}
