global:
  scrape_interval: 5s

scrape_configs:
  - job_name: aiodag
    authorization:
      credentials_file: api-key
    static_configs:
      - targets: [aiodag:8000]
