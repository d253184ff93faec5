{{/* Always contains "lowbit", which the alerts look for, and leaves room for suffixes. */}}
{{- define "lowbit.name" -}}
{{- if and (contains "lowbit" .Release.Name) (le (len .Release.Name) 40) -}}
{{ .Release.Name }}
{{- else if le (len .Release.Name) 33 -}}
{{ .Release.Name }}-lowbit
{{- else -}}
{{ .Release.Name | trunc 26 }}-{{ .Release.Name | sha256sum | trunc 6 }}-lowbit
{{- end -}}
{{- end }}

{{- define "lowbit.release" -}}
app.kubernetes.io/name: lowbit
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "lowbit.labels" -}}
{{ include "lowbit.release" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "lowbit.serverSelector" -}}
{{ include "lowbit.release" . }}
app.kubernetes.io/component: server
{{- end }}

{{- define "lowbit.databaseSelector" -}}
{{ include "lowbit.release" . }}
app.kubernetes.io/component: database
{{- end }}

{{- define "lowbit.keysSecret" -}}
{{ .Values.keys.existingSecret | default (printf "%s-keys" (include "lowbit.name" .)) }}
{{- end }}
