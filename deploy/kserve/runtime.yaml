# sed "s|LOWBIT_IMAGE|$IMAGE|" deploy/kserve/runtime.yaml | kubectl apply -f -
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: lowbit
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: lowbit, version: "1", autoSelect: true, priority: 1}
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: LOWBIT_IMAGE
      # Jobs are off, since they would be lost with the pod's data folder.
      args: [serve, /mnt/models, --port=8080, --max-jobs=0, --shutdown-delay-seconds=5, --drain-seconds=20]
      ports:
        - {containerPort: 8080, protocol: TCP}
      readinessProbe:
        httpGet: {path: /v2/health/ready, port: 8080}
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
