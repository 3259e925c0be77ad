global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: slabserve
    # From another host, series are summed over tenants unless an admin's key is sent:
    # authorization: {credentials_file: /etc/prometheus/slabserve.key}
    static_configs:
      - targets: ["slabserve:8080"]
