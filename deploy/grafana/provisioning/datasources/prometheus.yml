apiVersion: 1
datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://prometheus:9090
    isDefault: true
    jsonData:
      # Grafana works $__rate_interval out from this. Keep it equal to the scrape interval.
      timeInterval: 15s
