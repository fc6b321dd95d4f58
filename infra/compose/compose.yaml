# Dagster on PostgreSQL, a Ray cluster and an S3 server on one machine. See docs/deployment.md.
# Only the UI and S3 are published, and only on loopback. The secrets come from .env, and have no defaults.
name: splatlabel

x-splatlabel: &splatlabel
  image: splatlabel:0.4.0
  pull_policy: never
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-s3: &s3
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-pipeline: &pipeline
  AWS_ACCESS_KEY_ID: pipeline
  AWS_SECRET_ACCESS_KEY: ${S3_PIPELINE_SECRET:?run ./make-secrets}

x-ray: &ray
  RAY_CLIENT_RECONNECT_GRACE_PERIOD: "10"  # seconds for which a killed run keeps its actors
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_TOKEN:?run ./make-secrets}

x-dagster: &dagster
  DAGSTER_HOME: /opt/dagster/dagster_home
  DAGSTER_PG_HOST: postgres
  DAGSTER_PG_PORT: "5432"
  DAGSTER_PG_PASSWORD: ${POSTGRES_SECRET:?run ./make-secrets}
  DAGSTER_SENSOR_GRPC_TIMEOUT_SECONDS: "900"  # the first survey of a large source

x-dagster-volumes: &dagster-volumes
  - dagster:/opt/dagster/dagster_home
  - ./dagster.yaml:/opt/dagster/dagster_home/dagster.yaml:ro
  - ./workspace.yaml:/opt/dagster/dagster_home/workspace.yaml:ro
  - ./settings.yaml:/infra/compose/settings.yaml:ro
  - ./fail_orphaned_runs.py:/infra/compose/fail_orphaned_runs.py:ro

services:
  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: dagster
      POSTGRES_PASSWORD: ${POSTGRES_SECRET:?run ./make-secrets}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [dagster]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=dagster]
      interval: 5s
      retries: 24

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # The master, volume server and filer ask for no keys, so they stay on the container's own loopback.
    command:
      - server
      - -dir=/data
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -s3.config=/etc/seaweedfs/identities.json
    configs: [{source: identities, target: /etc/seaweedfs/identities.json}]
    volumes: ["s3:/data"]
    ports: ["127.0.0.1:8333:8333"]
    networks: [work]

  buckets:
    <<: *splatlabel
    restart: "no"
    command: [python, /infra/compose/create_buckets.py]
    environment:
      <<: *s3
      AWS_ACCESS_KEY_ID: admin
      AWS_SECRET_ACCESS_KEY: ${S3_ADMIN_SECRET:?run ./make-secrets}
    volumes:
      - ./create_buckets.py:/infra/compose/create_buckets.py:ro
      - ../policies:/infra/policies:ro
    networks: [work]
    depends_on: [s3]

  ray-head:
    <<: *splatlabel
    command:
      - ray
      - start
      - --block
      - --head
      - --port=6379
      - --ray-client-server-port=10001
      - --num-cpus=0
      - --include-dashboard=false
      - --object-store-memory=268435456
    environment:
      <<: *ray
      # Ray Client's server forks for each run, and gRPC's fork handlers kill some of those children.
      GRPC_ENABLE_FORK_SUPPORT: "0"
    shm_size: 512m
    networks: [work]
    healthcheck:
      test: [CMD, ray, health-check, --address=127.0.0.1:6379]
      interval: 30s
      start_period: 2m

  ray-worker:
    <<: *splatlabel
    command: [ray, start, --block, --address=ray-head:6379, --object-store-memory=268435456]
    environment:
      <<: [*s3, *pipeline, *ray]
    shm_size: 512m
    networks: [work]
    depends_on:
      ray-head: {condition: service_healthy}

  # Evaluates the sensors and the schedule, and hosts the runs, which drive Ray.
  code:
    <<: *splatlabel
    command:
      - sh
      - -c
      - >-
        python /infra/compose/fail_orphaned_runs.py &&
        exec dagster api grpc --host=0.0.0.0 --port=4000 --module-name=splatlabel.dagster_project.definitions
    environment:
      <<: [*s3, *pipeline, *ray, *dagster]
      SPLATLABEL_SOURCE: ${SPLATLABEL_SOURCE:-s3://drives}
      SPLATLABEL_OUT: s3://labels
      SPLATLABEL_CONFIG: /infra/compose/settings.yaml
      SPLATLABEL_RAY: ray://ray-head:10001
      SPLATLABEL_DETECTIONS: ${SPLATLABEL_DETECTIONS:-}
      SPLATLABEL_NIGHTLY: ${SPLATLABEL_NIGHTLY:-0 1 * * *}
      SPLATLABEL_TIMEZONE: ${SPLATLABEL_TIMEZONE:-UTC}
      SPLATLABEL_WEBHOOK: ${SPLATLABEL_WEBHOOK:-}
    volumes: *dagster-volumes
    networks: [dagster, work]
    healthcheck:
      test: [CMD, dagster, api, grpc-health-check, --port=4000]
      interval: 30s
      start_period: 2m
    depends_on:
      postgres: {condition: service_healthy}
      buckets: {condition: service_completed_successfully}
      ray-worker: {condition: service_started}

  daemon: &control
    <<: *splatlabel
    command: [dagster-daemon, run, --workspace=/opt/dagster/dagster_home/workspace.yaml]
    environment: *dagster
    volumes: *dagster-volumes
    networks: [dagster]
    depends_on:
      code: {condition: service_healthy}

  webserver:
    <<: *control
    command: [dagster-webserver, --host=0.0.0.0, --port=3000, --workspace=/opt/dagster/dagster_home/workspace.yaml]
    ports: ["127.0.0.1:3000:3000"]

  # docker compose run --rm operator splatlabel status s3://labels
  operator:
    <<: *splatlabel
    restart: "no"
    profiles: [operator]
    environment:
      <<: [*s3, *ray]
      AWS_ACCESS_KEY_ID: operator
      AWS_SECRET_ACCESS_KEY: ${S3_OPERATOR_SECRET:?run ./make-secrets}
    volumes: ["./settings.yaml:/infra/compose/settings.yaml:ro"]
    networks: [work]

configs:
  # Only admin has rights of its own. The others have those that the buckets' policies give them.
  identities:
    content: |
      {"identities": [
        {"name": "admin", "actions": ["Admin"], "credentials": [{"accessKey": "admin", "secretKey": "${S3_ADMIN_SECRET:?run ./make-secrets}"}]},
        {"name": "splatlabel-pipeline", "credentials": [{"accessKey": "pipeline", "secretKey": "${S3_PIPELINE_SECRET:?run ./make-secrets}"}]},
        {"name": "splatlabel-operator", "credentials": [{"accessKey": "operator", "secretKey": "${S3_OPERATOR_SECRET:?run ./make-secrets}"}]},
        {"name": "splatlabel-uploader", "credentials": [{"accessKey": "uploader", "secretKey": "${S3_UPLOADER_SECRET:?run ./make-secrets}"}]},
        {"name": "splatlabel-reader", "credentials": [{"accessKey": "reader", "secretKey": "${S3_READER_SECRET:?run ./make-secrets}"}]}
      ]}

networks:
  dagster:
  work:

volumes:
  dagster:
  postgres:
  s3:
