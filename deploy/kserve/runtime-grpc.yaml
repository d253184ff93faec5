# For an InferenceService with protocolVersion: grpc-v2. Knative routes to one port, so it is a runtime apart.
# sed "s|LOWBIT_IMAGE|$IMAGE|" deploy/kserve/runtime-grpc.yaml | kubectl apply -f -
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: lowbit-grpc
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: lowbit, version: "1", autoSelect: true, priority: 1}
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: LOWBIT_IMAGE
      args: [serve, /mnt/models, --port=8080, --grpc-port=8081, --max-jobs=0, --shutdown-delay-seconds=5, --drain-seconds=20]
      ports:
        - {name: h2c, containerPort: 8081, protocol: TCP}
      readinessProbe:
        grpc: {port: 8081}
        periodSeconds: 5
        timeoutSeconds: 5
      resources:
        requests: {cpu: "2", memory: 2Gi}
        limits: {cpu: "2", memory: 4Gi}
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: lowbit-data, mountPath: /data}
  volumes:
    - {name: lowbit-data, emptyDir: {}}
