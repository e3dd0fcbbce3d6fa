{{/*
The start of every object's name. Two releases never share one.
It has at most 44 characters, which leaves room for the host names of the warm Job's pods.
A release's name may be too long, have dots or start with a digit; a hash then keeps it apart.
*/}}
{{- define "mmstitch.name" -}}
{{- $release := .Release.Name -}}
{{- if eq $release "mmstitch" -}}
mmstitch
{{- else if regexMatch "^[a-z][-a-z0-9]{0,34}$" $release -}}
{{ $release }}-mmstitch
{{- else -}}
mmstitch-{{ $release | replace "." "-" | trunc 26 }}-{{ sha256sum $release | trunc 8 }}
{{- end -}}
{{- end }}

{{/* The labels of all the release's pods. */}}
{{- define "mmstitch.releaseSelector" -}}
app.kubernetes.io/name: mmstitch
app.kubernetes.io/instance: {{ toJson .Release.Name }}
{{- end }}

{{/* The labels of one component's pods. Takes (list $ COMPONENT). */}}
{{- define "mmstitch.selector" -}}
{{ include "mmstitch.releaseSelector" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/*
An object's name, namespace and labels.
Takes root; component, which also ends the name; and optionally name and labels.
*/}}
{{- define "mmstitch.metadata" -}}
{{- $labels := include "mmstitch.selector" (list .root .component) | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
name: {{ .name | default (printf "%s-%s" (include "mmstitch.name" .root) .component) }}
namespace: {{ toJson .root.Release.Namespace }}
labels:
  {{- merge $labels (.labels | default dict) | toYaml | nindent 2 }}
{{- end }}

{{/* One of our three images. Takes (list $ NAME). */}}
{{- define "mmstitch.image" -}}
{{- $root := first . -}}
{{- with $root.Values.image.registry }}{{ trimSuffix "/" . }}/{{ end -}}
{{ last . }}:{{ $root.Values.image.tag | default $root.Chart.AppVersion }}
{{- end }}

{{/*
Text as a container's argument or variable, in quotes. Kubernetes would replace $(NAME) in it, and
turns $$ back into $.
*/}}
{{- define "mmstitch.literal" -}}
{{ replace "$" "$$" . | toJson }}
{{- end }}
