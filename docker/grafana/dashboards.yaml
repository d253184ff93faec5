apiVersion: 1
providers:
  - name: lowbit
    type: file
    options:
      path: /etc/grafana/dashboards
