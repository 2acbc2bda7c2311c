# An example. The alerts and the dashboard rely on these names of jobs.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: lamina-builder
    static_configs:
      - targets: ["builder-1:9464", "builder-2:9464"]
  - job_name: lamina-gateway
    static_configs:
      - targets: ["gateway-1:9464", "gateway-2:9464"]
  - job_name: lamina-host
    static_configs:
      - targets: ["host-1:9464", "host-2:9464", "host-3:9464"]

  # On AWS, give each job this in place of its static targets, with its own group's name:
  #   ec2_sd_configs:
  #     - port: 9464
  #       filters: [{ name: "tag:Name", values: [lamina-host] }]
