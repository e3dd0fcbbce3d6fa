{{- with include "mmstitch.problems" . }}
{{- fail (printf "the values cannot work:%s" (replace "\n" "\n- " .)) }}
{{- end }}
