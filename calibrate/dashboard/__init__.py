"""`guard dashboard`: Grafana panels, Prometheus alerts, and the files that provision them."""
