{{- if and (or .Values.keys.api .Values.keys.admin) (not .Values.keys.existingSecret) }}
{{ include "lowbit.randomSecret" (dict "root" . "name" (include "lowbit.keysSecret" .) "entries" (list "api-key" "admin-key")) }}
{{- end }}
