global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

scrape_configs:
  # The rule for a daemon that is down finds its targets by this name.
  - job_name: quantd
    file_sd_configs:
      - files: [targets.yml]
