groups:
  - name: quantd
    rules:
      - record: kernel:quantd_throughput_bytes_per_second:rate5m
        # Over device time, not wall time. An idle kernel has no value.
        expr: rate(quantd_kernel_bytes_total[5m]) / (rate(quantd_kernel_seconds_total[5m]) > 0)

      - record: kernel:quantd_roofline:ratio_rate5m
        expr: |
          kernel:quantd_throughput_bytes_per_second:rate5m
            / on (job, instance, device) group_left () quantd_device_peak_bytes_per_second

      - record: instance:quantd_server_errors:ratio_rate5m
        # Wrong input, cancellation and back-pressure are not the daemon's faults.
        expr: |
          sum by (job, instance) (rate(quantd_requests_total{code=~"INTERNAL|UNKNOWN|DATA_LOSS"}[5m]))
            / (sum by (job, instance) (rate(quantd_requests_total[5m])) > 0)

      # A daemon forgets its cards and its benchmarks when it restarts. The rules that read their own
      # last value remember them for two days, and over an hour without Prometheus.
      - record: device:quantd_seen_timestamp_seconds:last
        expr: |
          (
            max by (job, instance, device, model) (quantd_device_info{device!~"cpu.*"}) * time()
              or last_over_time(device:quantd_seen_timestamp_seconds:last[1h])
          ) > time() - 2 * 86400

      - record: device:quantd_gone_seconds:last
        # Its daemon answers, and does not list it.
        expr: |
          time() - device:quantd_seen_timestamp_seconds:last
            unless on (job, instance, device) quantd_device_info
            and on (job, instance) quantd_device_info

      - record: instance:quantd_gpus:count
        expr: |
          count by (job, instance) (quantd_device_info{device!~"cpu.*"})
            or 0 * count by (job, instance) (quantd_device_info)

      - record: kernel:quantd_benchmark_timestamp_seconds:last
        expr: |
          (
            quantd_last_benchmark_timestamp_seconds
              or last_over_time(kernel:quantd_benchmark_timestamp_seconds:last[1h])
                # The card has been measured in another instance since.
                unless on (job, device, op, format, size)
                  quantd_last_benchmark_timestamp_seconds{device=~"(GPU|MIG)-.*"}
          ) > time() - 2 * 86400
            unless on (job, instance, device) device:quantd_gone_seconds:last

      - record: kernel:quantd_benchmark_bytes_per_second:recent
        expr: |
          (
            quantd_last_benchmark_bytes_per_second
                * on (job, instance, device) group_left (model) quantd_device_info
              or last_over_time(kernel:quantd_benchmark_bytes_per_second:recent[1h])
          ) and ignoring (model) kernel:quantd_benchmark_timestamp_seconds:last

      - record: kernel:quantd_benchmark_to_median:ratio
        expr: |
          kernel:quantd_benchmark_bytes_per_second:recent
            / on (job, model, op, format, size) group_left ()
              quantile by (job, model, op, format, size) (0.5, kernel:quantd_benchmark_bytes_per_second:recent)

      # The cards that need attention. A slow one has its share of the median, and the others have 1.
      - record: device:quantd_finding:current
        labels: {finding: slow}
        # Only a large launch says anything about the card. Of fewer than three, none is the odd one.
        expr: |
          min by (job, instance, device, model) (
            kernel:quantd_benchmark_to_median:ratio{size="large"}
              and on (job, model, op, format, size)
                count by (job, model, op, format, size) (kernel:quantd_benchmark_to_median:ratio) >= 3
          ) < 0.93

      - record: device:quantd_finding:current
        labels: {finding: missing}
        # Not once the host has as many cards as before, or the card is in another.
        expr: |
          group by (job, instance, device, model) (device:quantd_gone_seconds:last)
            and on (job, instance) instance:quantd_gpus:count < max_over_time(instance:quantd_gpus:count[2d])
            unless on (job, device) quantd_device_info

      - record: device:quantd_finding:current
        labels: {finding: lost}
        expr: group by (job, instance, device) (quantd_device_healthy == 0)

      - alert: QuantdDown
        expr: up{job="quantd"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not answered a scrape for 5 minutes."

      - alert: QuantdDeviceLost
        expr: quantd_device_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} serves without {{ $labels.device }} until it restarts."

      - alert: QuantdDeviceMissing
        expr: min without (finding) (device:quantd_finding:current{finding="missing"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has started without {{ $labels.device }}."

      - alert: QuantdServerErrors
        expr: instance:quantd_server_errors:ratio_rate5m > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls."

      - alert: QuantdSlowDevice
        expr: min without (finding) (device:quantd_finding:current{finding="slow"})
        # A sweep reaches the devices one by one, so the median takes a while to settle.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.device }} of {{ $labels.instance }} reached {{ $value | humanizePercentage }}
            of the median {{ $labels.model }}.

      - alert: QuantdServingFromCpu
        expr: quantd_device_info{device=~"cpu.*"} and on (job) quantd_device_info{device!~"cpu.*"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} serves from its CPU, while others have GPUs."

      - alert: QuantdQueueSlow
        expr: histogram_quantile(0.9, rate(quantd_queue_wait_seconds_bucket[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Work waits over a second for {{ $labels.device }} of {{ $labels.instance }}."

      - alert: QuantdMemoryBudgetFull
        expr: avg_over_time(quantd_memory_used_bytes[5m]) / quantd_memory_budget_bytes > 0.9
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is at its --max-queued-bytes, and turns calls away."

      - alert: QuantdJobStuck
        # A fetch from the Hub shows no progress until it is over.
        expr: |
          quantd_job_stalled_seconds{stage!="fetch"} > 1800
            or quantd_job_stalled_seconds{stage="fetch"} > 6 * 3600
        labels: {severity: warning}
        annotations:
          summary: >-
            A job on {{ $labels.instance }} has made no progress in its {{ $labels.stage }} stage
            for {{ $value | humanizeDuration }}.

      - alert: QuantdJobsNotStored
        expr: quantd_job_unstored > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its --state-dir."
