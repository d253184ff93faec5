{{/* Not empty when the values ask for several replicas. */}}
{{- define "lowbit.replicated" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end }}

{{/* Why two pods running at once would disagree, and the fix. Empty when they would agree. */}}
{{- define "lowbit.disagreement" -}}
{{- $data := .Values.data -}}
{{- $models := .Values.models -}}
{{- if not (or .Values.jobs.existingSecret .Values.jobs.postgresql.enabled) -}}
Each replica would know only its own jobs; set jobs.postgresql.enabled or jobs.existingSecret.
{{- else if and $data.persistent (ne $data.accessMode "ReadWriteMany") -}}
Replicas cannot share a {{ $data.accessMode }} data volume; set data.accessMode=ReadWriteMany, or turn off data.persistent and keys.admin.
{{- else if and (not $data.persistent) .Values.keys.admin -}}
An upload or a variable write would reach only one replica; turn on data.persistent with data.accessMode=ReadWriteMany, or turn off keys.admin.
{{- else if not $models.watch -}}
Replicas would serve different models after a change; set models.watch=true.
{{- else if pick $models.volume "emptyDir" "ephemeral" "hostPath" -}}
Each replica would have a models volume of its own; give models.volume a source that all nodes share.
{{- end -}}
{{- end }}

{{- define "lowbit.checkValues" -}}
{{- $values := .Values -}}
{{- if and $values.jobs.existingSecret $values.jobs.postgresql.enabled -}}
  {{- fail "jobs.existingSecret and jobs.postgresql.enabled name two databases; keep one." -}}
{{- end -}}
{{- if and $values.data.existingClaim (not $values.data.persistent) -}}
  {{- fail "data.existingClaim would go unused; turn on data.persistent." -}}
{{- end -}}
{{- if not (or $values.models.hub $values.models.volume $values.keys.admin $values.data.persistent) -}}
  {{- fail "There would be no way to get a model; set models.hub or models.volume, or turn on keys.admin." -}}
{{- end -}}
{{- if eq (int $values.service.port) (int $values.service.grpcPort) -}}
  {{- fail "service.port and service.grpcPort are the same; change one, or set service.grpcPort=null." -}}
{{- end -}}

{{- if include "lowbit.replicated" . -}}
  {{- with include "lowbit.disagreement" . }}{{ fail . }}{{ end -}}
  {{- with $values.data.existingClaim -}}
    {{- $claim := lookup "v1" "PersistentVolumeClaim" $.Release.Namespace . -}}
    {{- if and $claim (not (has "ReadWriteMany" $claim.spec.accessModes)) -}}
      {{- fail (printf "The claim %s is not ReadWriteMany, so replicas cannot share it; name another." .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{/* Set in another way, these would slip past the checks above. */}}
{{- $owners := dict
  "host" "service" "port" "service.port" "paths" "models.volume" "watch" "models.watch"
  "data-dir" "data" "jobs-db" "jobs" "api-key" "keys" "admin-key" "keys"
  "grpc-port" "service.grpcPort" "tls-cert-file" "tls.existingSecret" "tls-key-file" "tls.existingSecret"
  "shutdown-delay-seconds" "shutdown" "drain-seconds" "shutdown" -}}
{{- range $option, $owner := $owners -}}
  {{- if hasKey $values.options $option -}}
    {{- fail (printf "The chart sets options.%s itself; use the value %s." $option $owner) -}}
  {{- end -}}
  {{- range $values.env -}}
    {{- if eq .name (printf "LOWBIT_%s" ($option | upper | replace "-" "_")) -}}
      {{- fail (printf "The chart sets %s itself; use the value %s." .name $owner) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end }}
