apiVersion: v1
kind: Service
metadata:
  name: {{ include "lowbit.name" . }}
  labels:
    {{- include "lowbit.labels" . | nindent 4 }}
    app.kubernetes.io/component: server
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "lowbit.serverSelector" . | nindent 4 }}
  ports:
    {{- $tls := (.Values.tls).existingSecret }}
    - {name: http, port: {{ .Values.service.port }}, targetPort: http{{ if $tls }}, appProtocol: https{{ end }}}
    {{- with .Values.service.grpcPort }}
    - {name: grpc, port: {{ . }}, targetPort: grpc, appProtocol: {{ if $tls }}https{{ else }}kubernetes.io/h2c{{ end }}}
    {{- end }}
