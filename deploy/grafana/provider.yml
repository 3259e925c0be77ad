apiVersion: 1
providers:
  - name: slabserve
    type: file
    options:
      path: /etc/grafana/boards
