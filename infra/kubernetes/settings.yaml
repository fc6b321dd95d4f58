# splatlabel's settings for every run: see docs/settings.md.
compute:
  # With no worker up, a run cannot see what the cluster could give, so it asks for this much. Keep these in step with
  # maxReplicas and the worker's resources in ray-cluster.yaml.
  workers: 8
  gpus_per_worker: 1
  cpus_per_worker: 4
