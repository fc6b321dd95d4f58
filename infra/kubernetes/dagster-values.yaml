# Values for Dagster's own chart, at the version of Dagster in the image. See docs/deployment.md.
global:
  postgresqlSecretName: splatlabel-postgres
generatePostgresqlPasswordSecret: false
postgresql:
  enabled: false  # bring a database that is backed up
  postgresqlHost: postgres.example.com
  postgresqlUsername: dagster
  postgresqlDatabase: dagster
  postgresqlScheme: postgresql+psycopg2  # SQLAlchemy 2.1 would look for psycopg 3, which the image lacks
  postgresqlParams: {sslmode: require}

# The UI has no login. Reach it by port-forward, or through an ingress that authenticates.
ingress:
  enabled: false
dagsterWebserver:
  service: {type: ClusterIP}
telemetry:
  enabled: false

dagsterDaemon:
  env:
    - {name: DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS, value: "900"}  # the first survey of a large source
  runRetries: {enabled: false}
  runMonitoring: {enabled: false}  # the chart's block has no limit on a run's length, so the one below replaces it
additionalInstanceConfig:
  run_monitoring:
    enabled: true
    start_timeout_seconds: 1200  # a new node pulls a large image
    max_runtime_seconds: 86400
  retention:
    schedule: {purge_after_days: 90}
    sensor:
      purge_after_days: {skipped: 7, failure: 30, success: 90}
concurrency:
  enabled: true
  pools: {granularity: run, defaultLimit: 1}  # one labeling run at a time, as each fills the Ray cluster

runLauncher:
  type: K8sRunLauncher
  config:
    k8sRunLauncher:
      runK8sConfig:
        jobSpecConfig: {ttlSecondsAfterFinished: 86400}

dagster-user-deployments:
  enabled: true
  rbacEnabled: false  # runs drive Ray, and start no pods
  serviceAccount: {create: false, name: splatlabel}
  deployments:
    # Each run's pod inherits this image, environment, volumes and resources.
    - name: splatlabel
      image: {repository: registry.example.com/splatlabel, tag: 0.4.0, pullPolicy: IfNotPresent}
      dagsterApiGrpcArgs: [--module-name, splatlabel.dagster_project.definitions]
      port: 4000
      includeConfigInLaunchedRuns: {enabled: true}
      # Dagster stores `env` with each run, so secrets come only by reference.
      env:
        - {name: RAY_AUTH_MODE, value: token}
        - name: RAY_AUTH_TOKEN
          valueFrom:
            secretKeyRef: {name: splatlabel-ray, key: auth_token}
      envConfigMaps: [{name: splatlabel-environment}]
      envSecrets: [{name: splatlabel-s3}, {name: splatlabel-webhook}]
      volumes:
        - {name: settings, configMap: {name: splatlabel-settings}}
      volumeMounts:
        - {name: settings, mountPath: /etc/splatlabel, readOnly: true}
      resources:
        requests: {cpu: 500m, memory: 4Gi}
        limits: {memory: 8Gi}
