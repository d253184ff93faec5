# From the repository's root:  docker compose -f docker/compose.yaml up --build
name: lowbit

x-confined: &confined
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  lowbit:
    <<: *confined
    build:
      context: ..
      dockerfile: docker/Dockerfile
    command: [serve, --watch]
    environment: [LOWBIT_API_KEY, LOWBIT_ADMIN_KEY]  # taken from your shell, when set there
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:8001:8001"]  # HTTP and gRPC
    volumes:
      - ${LOWBIT_MODELS:-../models}:/models:ro
      - data:/data
    stop_grace_period: 30s  # longer than --drain-seconds

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../deploy/helm/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      # Anyone who reaches the port may look, and logging in is off.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/lowbit.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/lowbit.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/lowbit.yaml:ro
      - ../deploy/helm/monitoring/dashboard.json:/etc/grafana/dashboards/lowbit.json:ro
      - grafana:/var/lib/grafana

volumes:
  data:
  prometheus:
  grafana:
