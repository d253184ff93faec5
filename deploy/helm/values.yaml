image:
  # Required: where you pushed the image that docker/Dockerfile builds.
  repository: ""
  # The chart's appVersion when empty.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# More than one replica, or autoscaling, needs PostgreSQL, and either a shared data volume or no admin key.
replicas: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  cpuPercent: 70
# Made when there can be several replicas.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Pools grow up to the CPU limit, rounded down. Without a limit they grow to the node's size.
resources:
  requests: {cpu: 2, memory: 2Gi}
  limits: {cpu: 2, memory: 4Gi}

keys:
  # Require a key for calling models.
  api: true
  # Turn on the routes that upload, compile and change things.
  admin: true
  # A Secret with the entries api-key and admin-key. Without one, the chart makes random keys.
  existingSecret: ""

models:
  # Models to serve by name, such as hf://sentence-transformers/all-MiniLM-L6-v2. Each is compiled once, into the data volume.
  hub: []
  # Any volume source that holds bundles; it is mounted read-only. Without one, upload models over HTTP.
  # Example: {persistentVolumeClaim: {claimName: models}}
  volume: {}
  subPath: ""
  # Pick up changes in the models and data volumes.
  watch: true

# Uploads, pins, variable values, the copies that workers map, and jobs unless they are in PostgreSQL.
data:
  # When false, each pod has an empty folder of its own, which ends with it.
  persistent: true
  existingClaim: ""
  # Of the claim that the chart makes, or of existingClaim.
  accessMode: ReadWriteOnce
  storageClass: ""
  size: 10Gi

jobs:
  # A Secret whose entry url is postgresql://USER:PASSWORD@HOST/DATABASE.
  existingSecret: ""
  # Or let the chart run one PostgreSQL pod, with no standby and no backups.
  postgresql:
    enabled: false
    image: postgres:17-bookworm
    storageClass: ""
    size: 10Gi
    resources:
      requests: {cpu: 250m, memory: 256Mi}
      limits: {memory: 1Gi}

# Flags of `lowbit serve`, without their dashes. Example: {max-batch-size: 64, access-log: true}
options: {}
# More variables for the container, in Kubernetes' own form.
env: []

# The time that a pod gets to start listening. It gets 10 minutes more for each of models.hub.
startupSeconds: 120
# After SIGTERM: go on accepting while the Service drops the pod, then finish what was accepted.
shutdown:
  delaySeconds: 5
  drainSeconds: 25

service:
  type: ClusterIP
  port: 8000
  # null turns gRPC off.
  grpcPort: 8001
  annotations: {}

tls:
  # A Secret with the entries tls.crt and tls.key, as cert-manager writes. With one, both ports take only TLS.
  existingSecret: ""

monitoring:
  # These two need the Prometheus Operator, and the labels that your Prometheus selects.
  serviceMonitor: false
  alerts: false
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard: false

# The image's user. Set the three to null where the platform assigns them.
podSecurityContext:
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
serviceAccountName: ""
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
