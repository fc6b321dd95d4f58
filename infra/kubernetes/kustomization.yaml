# Everything but Dagster itself: kubectl apply --kustomize infra/kubernetes. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: splatlabel
resources: [access.yaml, ray-cluster.yaml]
images:
  - {name: splatlabel, newName: registry.example.com/splatlabel, newTag: 0.4.0}
configMapGenerator:
  - name: splatlabel-settings
    files: [settings.yaml]
  - name: splatlabel-environment
    literals:
      - AWS_DEFAULT_REGION=us-east-1
      - RAY_CLIENT_RECONNECT_GRACE_PERIOD=10  # seconds for which a killed run keeps its actors
      - SPLATLABEL_SOURCE=s3://drives
      - SPLATLABEL_OUT=s3://labels
      - SPLATLABEL_CONFIG=/etc/splatlabel/settings.yaml
      - SPLATLABEL_RAY=ray://splatlabel-head-svc:10001
generatorOptions:
  disableNameSuffixHash: true  # dagster-values.yaml refers to them by name
