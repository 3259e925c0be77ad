# Every port is published on loopback only: Prometheus has no login, and Grafana lets anyone look.
name: slabserve

services:
  slabserve:
    image: slabserve:cpu
    build:
      context: ../..
      dockerfile: deploy/container/Dockerfile
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      # Remove this before publishing the ports beyond loopback. A key is enforced either way.
      - --no-auth
      # Prometheus uses this name. Other names are refused, as they are on loopback.
      - --allowed-host=slabserve
    environment: [HF_TOKEN, SLABSERVE_API_KEY]
    ports: ["127.0.0.1:8080:8080", "127.0.0.1:50051:50051"]
    volumes: ["models:/cache"]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    # Longer than the drain.
    stop_grace_period: 45s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["../prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/boards/slabserve.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../grafana/board.json:/etc/grafana/boards/slabserve.json:ro
      - ../grafana/datasource.yml:/etc/grafana/provisioning/datasources/slabserve.yml:ro
      - ../grafana/provider.yml:/etc/grafana/provisioning/dashboards/slabserve.yml:ro
    restart: unless-stopped

volumes:
  models:
  prometheus:
