{{/* Together, the restricted pod security profile. */}}
{{- define "lowbit.podSecurity" -}}
runAsNonRoot: true
seccompProfile: {type: RuntimeDefault}
fsGroupChangePolicy: OnRootMismatch
{{- end }}

{{- define "lowbit.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* A Secret with a random value for each of .entries. Upgrades keep the values. */}}
{{- define "lowbit.randomSecret" -}}
{{- $stored := (lookup "v1" "Secret" .root.Release.Namespace .name).data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  name: {{ .name }}
  labels: {{- include "lowbit.labels" .root | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
data:
  {{- range .entries }}
  {{ . }}: {{ get $stored . | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
