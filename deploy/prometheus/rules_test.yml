# promtool test rules rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m

tests:
  - name: rates are over device time, and an idle kernel has none
    interval: 1m
    input_series:
      - {series: 'quantd_kernel_bytes_total{instance="a", device="g", op="quantize"}', values: 0+6000x10}
      - {series: 'quantd_kernel_seconds_total{instance="a", device="g", op="quantize"}', values: 0+2x10}
      - {series: 'quantd_kernel_bytes_total{instance="a", device="g", op="amax"}', values: 50x10}
      - {series: 'quantd_kernel_seconds_total{instance="a", device="g", op="amax"}', values: 1x10}
      - {series: 'quantd_device_peak_bytes_per_second{instance="a", device="g"}', values: 4000x10}
    promql_expr_test:
      - expr: round(kernel:quantd_roofline:ratio_rate5m * 100)
        eval_time: 10m
        exp_samples: [{labels: '{instance="a", device="g", op="quantize"}', value: 75}]

  - name: a daemon is down, but not for a restart or another job
    interval: 1m
    input_series:
      - {series: 'up{job="quantd", instance="a"}', values: 1 0x9}
      - {series: 'up{job="quantd", instance="b"}', values: 1x7 0 0 0}
      - {series: 'up{job="other", instance="c"}', values: 0x10}
    alert_rule_test:
      - alertname: QuantdDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: quantd, instance: a}
            exp_annotations: {summary: a has not answered a scrape for 5 minutes.}

  - name: a device is lost until its daemon restarts
    interval: 1m
    input_series:
      - {series: 'quantd_device_healthy{instance="a", device="g"}', values: 1 0 0 0 1 1}
      - {series: 'quantd_device_healthy{instance="a", device="h"}', values: 1x5}
    alert_rule_test:
      - alertname: QuantdDeviceLost
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: g}
            exp_annotations: {summary: a serves without g until it restarts.}
      - {alertname: QuantdDeviceLost, eval_time: 5m}

  - name: only the daemon's own errors count
    interval: 1m
    input_series:
      - {series: 'quantd_requests_total{instance="a", code="OK"}', values: 0+95x20}
      - {series: 'quantd_requests_total{instance="a", code="INTERNAL"}', values: 0+5x20}
      - {series: 'quantd_requests_total{instance="b", code="INVALID_ARGUMENT"}', values: 0+50x20}
      - {series: 'quantd_requests_total{instance="b", code="RESOURCE_EXHAUSTED"}', values: 0+50x20}
    alert_rule_test:
      - alertname: QuantdServerErrors
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations: {summary: a fails 5% of its calls.}

  - name: a card is slow by recent large benchmarks, against three or more of its model
    interval: 1m
    input_series:
      - {series: 'quantd_device_info{instance="a", device="g", model="H200"}', values: 1x20}
      - {series: 'quantd_device_info{instance="b", device="g", model="H200"}', values: 1x20}
      - {series: 'quantd_device_info{instance="slow", device="g", model="H200"}', values: 1x20}
      - {series: 'quantd_device_info{instance="stale", device="g", model="H200"}', values: 1x20}
      - {series: 'quantd_device_info{instance="c", device="g", model="H100"}', values: 1x20}
      - {series: 'quantd_device_info{instance="d", device="g", model="H100"}', values: 1x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="a", device="g", size="large"}', values: 102x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="a", device="g", size="small"}', values: 1x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="b", device="g", size="large"}', values: 100x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="slow", device="g", size="large"}', values: 80x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="stale", device="g", size="large"}', values: 10x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="c", device="g", size="large"}', values: 70x20}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="d", device="g", size="large"}', values: 30x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="a", device="g", size="large"}', values: 0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="a", device="g", size="small"}', values: 0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="b", device="g", size="large"}', values: 0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="slow", device="g", size="large"}', values: 0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="stale", device="g", size="large"}', values: -200000+0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="c", device="g", size="large"}', values: 0x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="d", device="g", size="large"}', values: 0x20}
    alert_rule_test:
      - {alertname: QuantdSlowDevice, eval_time: 10m}
      - alertname: QuantdSlowDevice
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: slow, device: g, model: H200}
            exp_annotations: {summary: g of slow reached 80% of the median H200.}

  - name: a slow card stays slow over a restart, until it is measured again or taken out
    interval: 1m
    input_series:
      - {series: 'quantd_device_info{instance="a", device="g", model="H200"}', values: 1x300}
      - {series: 'quantd_device_info{instance="a", device="h", model="H200"}', values: 1x300}
      - {series: 'quantd_device_info{instance="a", device="i", model="H200"}', values: 1x300}
      - {series: 'quantd_device_info{instance="b", device="mended", model="H200"}', values: 1x20 stale _x9 1x270}
      - {series: 'quantd_device_info{instance="b", device="removed", model="H200"}', values: 1x20 stale _x9 1x170 stale}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="a", device="g", size="large"}', values: 100x20 stale}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="a", device="h", size="large"}', values: 100x20 stale}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="a", device="i", size="large"}', values: 100x20 stale}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="b", device="mended", size="large"}', values: 90x20 stale _x179 99x5 stale}
      - {series: 'quantd_last_benchmark_bytes_per_second{instance="b", device="removed", size="large"}', values: 80x20 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="a", device="g", size="large"}', values: 0x20 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="a", device="h", size="large"}', values: 0x20 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="a", device="i", size="large"}', values: 0x20 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="b", device="mended", size="large"}', values: 0x20 stale _x179 12000x5 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="b", device="removed", size="large"}', values: 0x20 stale}
    alert_rule_test:
      - &standing
        alertname: QuantdSlowDevice
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b, device: mended, model: H200}
            exp_annotations: {summary: mended of b reached 90% of the median H200.}
          - exp_labels: {severity: warning, instance: b, device: removed, model: H200}
            exp_annotations: {summary: removed of b reached 80% of the median H200.}
      - {<<: *standing, eval_time: 32m}
      - {<<: *standing, eval_time: 195m}
      - {alertname: QuantdSlowDevice, eval_time: 205m}
      - {alertname: QuantdSlowDevice, eval_time: 290m}

  - name: a card that is measured again in another instance is judged by that
    interval: 1m
    input_series:
      - {series: 'quantd_device_info{instance="old", device="GPU-1", model="H200"}', values: 1x5 stale}
      - {series: 'quantd_device_info{instance="new", device="GPU-1", model="H200"}', values: _x10 1x20}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="old", device="GPU-1"}', values: 0x5 stale}
      - {series: 'quantd_last_benchmark_timestamp_seconds{instance="new", device="GPU-1"}', values: _x20 1200x10}
    promql_expr_test:
      - expr: sum by (instance) (kernel:quantd_benchmark_timestamp_seconds:last)
        eval_time: 15m
        exp_samples: [{labels: '{instance="old"}', value: 0}]
      - expr: sum by (instance) (kernel:quantd_benchmark_timestamp_seconds:last)
        eval_time: 25m
        exp_samples: [{labels: '{instance="new"}', value: 1200}]

  - name: a card is missing until it is replaced, and not while its daemon is down
    interval: 1m
    input_series:
      - {series: 'quantd_device_info{instance="a", device="stays", model="H200"}', values: 1x5 stale _x9 1x120}
      - {series: 'quantd_device_info{instance="a", device="goes", model="H200"}', values: 1x5 stale}
      - {series: 'quantd_device_info{instance="a", device="comes", model="H200"}', values: _x110 1x20}
    alert_rule_test:
      - {alertname: QuantdDeviceMissing, eval_time: 15m}
      - alertname: QuantdDeviceMissing
        eval_time: 100m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a, device: goes, model: H200}
            exp_annotations: {summary: a has started without goes.}
      - {alertname: QuantdDeviceMissing, eval_time: 115m}

  - name: a CPU is a fault only in a fleet of GPUs
    interval: 1m
    input_series:
      - {series: 'quantd_device_info{job="gpus", instance="a", device="GPU-1"}', values: 1x20}
      - {series: 'quantd_device_info{job="gpus", instance="b", device="cpu"}', values: 1x20}
      - {series: 'quantd_device_info{job="cpus", instance="c", device="cpu-0"}', values: 1x20}
    alert_rule_test:
      - alertname: QuantdServingFromCpu
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: gpus, instance: b, device: cpu}
            exp_annotations: {summary: "b serves from its CPU, while others have GPUs."}

  - name: overload shows in the queue and the budget
    interval: 1m
    input_series:
      - {series: 'quantd_queue_wait_seconds_bucket{instance="a", device="g", le="1"}', values: 0+5x20}
      - {series: 'quantd_queue_wait_seconds_bucket{instance="a", device="g", le="5"}', values: 0+10x20}
      - {series: 'quantd_queue_wait_seconds_bucket{instance="a", device="g", le="+Inf"}', values: 0+10x20}
      - {series: 'quantd_queue_wait_seconds_bucket{instance="b", device="g", le="1"}', values: 0+95x20}
      - {series: 'quantd_queue_wait_seconds_bucket{instance="b", device="g", le="5"}', values: 0+100x20}
      - {series: 'quantd_queue_wait_seconds_bucket{instance="b", device="g", le="+Inf"}', values: 0+100x20}
      - {series: 'quantd_memory_used_bytes{instance="a"}', values: 95x20}
      - {series: 'quantd_memory_budget_bytes{instance="a"}', values: 100x20}
      - {series: 'quantd_memory_used_bytes{instance="b"}', values: 95x20}
      - {series: 'quantd_memory_budget_bytes{instance="b"}', values: 200x20}
    alert_rule_test:
      - alertname: QuantdQueueSlow
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, device: g}
            exp_annotations: {summary: Work waits over a second for g of a.}
      - alertname: QuantdMemoryBudgetFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "a is at its --max-queued-bytes, and turns calls away."}

  - name: a job that stands still is stuck, and one that goes on or fetches is not
    interval: 1m
    input_series:
      - {series: 'quantd_job_stalled_seconds{instance="a", stage="write"}', values: 0+60x400}
      - {series: 'quantd_job_stalled_seconds{instance="b", stage="calibrate"}', values: 90x400}
      - {series: 'quantd_job_stalled_seconds{instance="c", stage="fetch"}', values: 0+60x400}
      - {series: 'quantd_job_unstored{instance="a"}', values: 0 1 1 0x20}
      - {series: 'quantd_job_unstored{instance="b"}', values: 1x20}
    alert_rule_test:
      - {alertname: QuantdJobStuck, eval_time: 30m, exp_alerts: []}
      - alertname: QuantdJobStuck
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stage: write}
            exp_annotations: {summary: A job on a has made no progress in its write stage for 31m 0s.}
      - alertname: QuantdJobStuck
        eval_time: 361m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, stage: write}
            exp_annotations: {summary: A job on a has made no progress in its write stage for 6h 1m 0s.}
          - exp_labels: {severity: warning, instance: c, stage: fetch}
            exp_annotations: {summary: A job on c has made no progress in its fetch stage for 6h 1m 0s.}
      - alertname: QuantdJobsNotStored
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: b}
            exp_annotations: {summary: b cannot write to its --state-dir.}
