storage:
  postgres:
    postgres_db:
      hostname: {env: DAGSTER_PG_HOST}
      port: {env: DAGSTER_PG_PORT}
      username: dagster
      password: {env: DAGSTER_PG_PASSWORD}
      db_name: dagster
      scheme: postgresql+psycopg2  # SQLAlchemy 2.1 would look for psycopg 3, which dagster-postgres does not bring
concurrency:
  pools: {granularity: run, default_limit: 1}  # one labeling run at a time, as each fills the Ray cluster
run_monitoring:
  enabled: true
  max_runtime_seconds: 86400
retention:
  schedule: {purge_after_days: 90}
  sensor:
    purge_after_days: {skipped: 7, failure: 30, success: 90}
telemetry: {enabled: false}
nux: {enabled: false}
