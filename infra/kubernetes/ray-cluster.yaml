# A head that does no labeling, and GPU workers that exist only while a run asks for them. Needs KubeRay 1.6 or later.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: splatlabel
spec:
  rayVersion: 2.61.0
  authOptions:
    mode: token
    secretName: splatlabel-ray
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300  # longer than the pause between the runs of a backfill
    securityContext: &unprivileged
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams:
      num-cpus: "0"
      object-store-memory: "268435456"
    template:
      spec:
        securityContext: &not-root
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: splatlabel
            securityContext: *unprivileged
            env:
              # Ray Client's server forks for each run, and gRPC's fork handlers kill some of those children.
              - {name: GRPC_ENABLE_FORK_SUPPORT, value: "0"}
            envFrom:
              - configMapRef: {name: splatlabel-environment}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
            resources:
              requests: {cpu: "1", memory: 6Gi}
              limits: {cpu: "2", memory: 6Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        object-store-memory: "268435456"
      template:
        spec:
          serviceAccountName: splatlabel
          securityContext: *not-root
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: splatlabel
              securityContext: *unprivileged
              envFrom:
                - configMapRef: {name: splatlabel-environment}
                - secretRef: {name: splatlabel-s3}
              resources:  # the disk holds the log in work and the one that is read ahead
                requests: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1", ephemeral-storage: 40Gi}
                limits: {cpu: "4", memory: 14Gi, nvidia.com/gpu: "1"}
