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

      - record: kernel:quantd_benchmark_bytes_per_second:recent
        # Only a large launch that had the device to itself says anything about the card.
        expr: |
          (
            quantd_last_benchmark_bytes_per_second{size="large"}
              and time() - quantd_last_benchmark_timestamp_seconds < 2 * 86400
          ) * on (job, instance, device) group_left (model) quantd_device_info

      - record: kernel:quantd_benchmark_to_median:ratio
        # Of fewer than three devices, none is the odd one.
        expr: |
          kernel:quantd_benchmark_bytes_per_second:recent
            / on (job, model, op, format) group_left () (
              quantile by (job, model, op, format) (0.5, kernel:quantd_benchmark_bytes_per_second:recent)
                and count by (job, model, op, format) (kernel:quantd_benchmark_bytes_per_second:recent) >= 3
            )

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

      - alert: QuantdServerErrors
        expr: instance:quantd_server_errors:ratio_rate5m > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its calls."

      - alert: QuantdSlowDevice
        expr: min by (job, instance, device, model) (kernel:quantd_benchmark_to_median:ratio) < 0.9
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
