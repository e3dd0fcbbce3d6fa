{{- range $component, $volume := dict "store" .Values.store.volume "models" .Values.modelCache.volume }}
{{- if and $volume.enabled (not $volume.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "mmstitch.metadata" (dict "root" $ "component" $component) | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteMany]
  {{- with $volume.storageClass }}
  storageClassName: {{ toJson . }}
  {{- end }}
  resources:
    requests: {storage: {{ toJson $volume.size }}}
{{- end }}
{{- end }}
