{{- $labels := merge (include "lowbit.labels" . | fromYaml) .Values.monitoring.labels -}}
{{- if .Values.monitoring.serviceMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "lowbit.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "lowbit.serverSelector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: 15s
      {{- if (.Values.tls).existingSecret }}
      # Prometheus calls each pod by an address that no certificate names, and sends no secret.
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      {{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "lowbit.name" . }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "lowbit.name" . }}-dashboard
  labels:
    {{- include "lowbit.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  lowbit.json: {{ .Files.Get "monitoring/dashboard.json" | toJson }}
{{- end }}
