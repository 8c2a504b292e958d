# One host's quantd with Prometheus and Grafana. Add compose.gpu.yaml to give it the GPUs.
name: quantd

services:
  quantd:
    build:
      context: ../dist
      dockerfile: ../deploy/Dockerfile
    # There is no TLS here, so publish this port on loopback only.
    command: [quantd, --listen=0.0.0.0:7470, --metrics-listen=0.0.0.0:7471, --insecure, --state-dir=/var/lib/quantd]
    ports: ["127.0.0.1:7470:7470"]
    # For jobs, mount a folder of models too, and add its --data-root to the command.
    volumes: ["jobs:/var/lib/quantd"]
    read_only: true
    cap_drop: [ALL]
    restart: unless-stopped
    stop_grace_period: 30s

  prometheus:
    image: prom/prometheus:v2.53.5
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:11.6.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose a password for Grafana's admin}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/quantd.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    restart: unless-stopped

volumes:
  jobs:
  prometheus:
