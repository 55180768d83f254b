apiVersion: 1
providers:
  - name: aiodag
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
