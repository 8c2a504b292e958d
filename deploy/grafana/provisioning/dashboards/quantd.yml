apiVersion: 1
providers:
  - name: quantd
    type: file
    options:
      path: /etc/grafana/dashboards
