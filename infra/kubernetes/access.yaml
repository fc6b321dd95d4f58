apiVersion: v1
kind: Namespace
metadata:
  name: splatlabel
  labels:
    pod-security.kubernetes.io/enforce: baseline
---
# Ray's workers, and Dagster's code server and runs. Bind it to the pipeline's cloud role, where there is one.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: splatlabel
automountServiceAccountToken: false
---
# Dagster's UI and code server ask for no login, so no pod of another namespace may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: own-namespace-only
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
