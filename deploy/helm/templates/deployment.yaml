{{- include "lowbit.checkValues" . -}}
{{- $name := include "lowbit.name" . -}}
{{- $tls := (.Values.tls).existingSecret -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty $tls)) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "lowbit.labels" . | nindent 4 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicas }}
  {{- end }}
  strategy:
    {{- if include "lowbit.disagreement" . }}
    # The old pod and the new one must not run at once.
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
    {{- end }}
  selector:
    matchLabels: {{- include "lowbit.serverSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (include "lowbit.serverSelector" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.shutdown.delaySeconds .Values.shutdown.drainSeconds 5 }}
      securityContext: {{- merge (include "lowbit.podSecurity" . | fromYaml) (.Values.podSecurityContext | default dict) | toYaml | nindent 8 }}
      {{- range $field, $value := pick .Values "serviceAccountName" "nodeSelector" "tolerations" "affinity" }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "lowbit.serverSelector" . | nindent 14 }}
      containers:
        - name: lowbit
          {{- $repository := required "Build docker/Dockerfile, push the image, and name it in image.repository." .Values.image.repository }}
          image: "{{ $repository }}:{{ .Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"" }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - serve
            {{- with .Values.models.hub }}
            - /models
            {{- toYaml . | nindent 12 }}
            {{- end }}
            - --shutdown-delay-seconds={{ .Values.shutdown.delaySeconds }}
            - --drain-seconds={{ .Values.shutdown.drainSeconds }}
            {{- if $tls }}
            - --tls-cert-file=/tls/tls.crt
            - --tls-key-file=/tls/tls.key
            {{- end }}
            {{- if .Values.models.watch }}
            - --watch
            {{- end }}
            {{- range $option, $value := .Values.options }}
            {{- if kindIs "string" $value }}
            - {{ printf "--%s=%s" $option $value | quote }}
            {{- else if not (kindIs "bool" $value) }}
            - --{{ $option }}={{ toJson $value }}
            {{- else if $value }}
            - --{{ $option }}
            {{- end }}
            {{- end }}
          env:
            {{- range $role := list "api" "admin" }}
            {{- if get $.Values.keys $role }}
            - name: LOWBIT_{{ upper $role }}_KEY
              valueFrom:
                secretKeyRef: {name: {{ include "lowbit.keysSecret" $ | quote }}, key: {{ $role }}-key}
            {{- end }}
            {{- end }}
            {{- if .Values.jobs.postgresql.enabled }}
            - name: LOWBIT_JOBS_DB
              value: postgresql://lowbit@{{ $name }}-postgresql/lowbit
            - name: PGPASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name }}-postgresql, key: password}
            {{- else if .Values.jobs.existingSecret }}
            - name: LOWBIT_JOBS_DB
              valueFrom:
                secretKeyRef: {name: {{ .Values.jobs.existingSecret | quote }}, key: url}
            {{- end }}
            {{- if not .Values.service.grpcPort }}
            - {name: LOWBIT_GRPC_PORT, value: ""}  # the image sets it to 8001
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            {{- if .Values.service.grpcPort }}
            - {name: grpc, containerPort: 8001}
            {{- end }}
          # The server is live while its models load, and ready once they have.
          startupProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: {{ div (add .Values.startupSeconds (mul 600 (len .Values.models.hub))) 2 }}
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http, scheme: {{ $scheme }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http, scheme: {{ $scheme }}}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext: {{- include "lowbit.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
            {{- if $tls }}
            - {name: tls, mountPath: /tls, readOnly: true}
            {{- end }}
            {{- if .Values.models.volume }}
            - {name: models, mountPath: /models, readOnly: true, subPath: {{ .Values.models.subPath | quote }}}
            {{- end }}
      volumes:
        - name: data
          {{- if .Values.data.persistent }}
          persistentVolumeClaim: {claimName: {{ .Values.data.existingClaim | default (printf "%s-data" $name) | quote }}}
          {{- else }}
          emptyDir: {sizeLimit: {{ .Values.data.size }}}
          {{- end }}
        - {name: tmp, emptyDir: {}}
        {{- with $tls }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- with .Values.models.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
