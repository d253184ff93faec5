{{- $database := .Values.jobs.postgresql -}}
{{- if $database.enabled }}
{{- $name := printf "%s-postgresql" (include "lowbit.name" .) }}
{{ include "lowbit.randomSecret" (dict "root" . "name" $name "entries" (list "password")) }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "lowbit.labels" . | nindent 4 }}
spec:
  selector: {{- include "lowbit.databaseSelector" . | nindent 4 }}
  ports:
    - {name: postgresql, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "lowbit.labels" . | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- include "lowbit.databaseSelector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "lowbit.databaseSelector" . | nindent 8 }}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        {{- include "lowbit.podSecurity" . | nindent 8 }}
        {{- if (.Values.podSecurityContext).runAsUser }}
        runAsUser: 999  # the image's postgres user
        runAsGroup: 999
        fsGroup: 999
        {{- end }}
      {{- with .Values.image.pullSecrets }}
      imagePullSecrets: {{ toJson . }}
      {{- end }}
      containers:
        - name: postgresql
          image: {{ $database.image | quote }}
          env:
            - {name: POSTGRES_USER, value: lowbit}
            # Below the mount point, since PostgreSQL must own an empty folder.
            - {name: PGDATA, value: /var/lib/postgresql/data/jobs}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ $name }}, key: password}
          ports:
            - {name: postgresql, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=lowbit]
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml $database.resources | nindent 12 }}
          securityContext: {{- include "lowbit.containerSecurity" . | nindent 12 }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/postgresql/data}
            - {name: sockets, mountPath: /var/run/postgresql}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $database.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $database.size }}}
{{- end }}
