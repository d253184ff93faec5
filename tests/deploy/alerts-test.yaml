# For `promtool test rules`. Each series has one value a minute.
rule_files: [../../deploy/helm/monitoring/alerts.yaml]
tests:
  - name: one replica down is routine, and all of them is not
    interval: 1m
    input_series:
      - {series: 'up{job="lowbit", instance="a"}', values: 0x20}
      - {series: 'up{job="lowbit", instance="b"}', values: 1x9 0x10}
      - {series: 'up{job="other"}', values: 0x20}
    alert_rule_test:
      - {alertname: LowbitDown, eval_time: 11m, exp_alerts: []}
      - alertname: LowbitDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {severity: critical, job: lowbit}
            exp_annotations:
              summary: No replica of lowbit answers; read the servers' logs.
      - {alertname: LowbitMissing, eval_time: 13m, exp_alerts: []}

  - name: the targets vanish
    interval: 1m
    input_series:
      - {series: 'up{job="my-lowbit"}', values: 1x4 stale}
      - {series: 'up{job="other"}', values: 1x20}
    alert_rule_test:
      - {alertname: LowbitMissing, eval_time: 9m, exp_alerts: []}
      - alertname: LowbitMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus has no lowbit target; check that its pods exist and are selected.

  - name: a version stays down on one replica, and another recovers
    interval: 1m
    input_series:
      - {series: 'lowbit_model_ready{job="lowbit", instance="a", model="m", version="1"}', values: 0x3 1x10}
      - {series: 'lowbit_model_ready{job="lowbit", instance="a", model="m", version="2"}', values: 0x14}
      - {series: 'lowbit_model_ready{job="lowbit", instance="b", model="m", version="2"}', values: 1x14}
    alert_rule_test:
      - {alertname: LowbitModelNotReady, eval_time: 4m, exp_alerts: []}
      - alertname: LowbitModelNotReady
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, job: lowbit, model: m, version: "2"}
            exp_annotations:
              summary: Version 2 of m is down on a replica; its /ready route says why.

  - name: our failures count, and callers' mistakes do not
    interval: 1m
    input_series:
      - {series: 'lowbit_requests_total{job="lowbit", model="m", outcome="success"}', values: 0+90x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="m", outcome="deadline_exceeded"}', values: 0+10x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="misused", outcome="invalid_input"}', values: 0+100x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="misused", outcome="internal"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: LowbitRequestsFailing, eval_time: 5m, exp_alerts: []}
      - alertname: LowbitRequestsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: lowbit, model: m}
            exp_annotations:
              summary: 10% of requests to m fail; the dashboard has the codes.
      - {alertname: LowbitOverloaded, eval_time: 15m, exp_alerts: []}

  - name: lasting overload, and a burst
    interval: 1m
    input_series:
      - {series: 'lowbit_requests_total{job="lowbit", model="m", outcome="success"}', values: 0+75x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="m", outcome="queue_full"}', values: 0+25x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="burst", outcome="success"}', values: 0+100x20}
      - {series: 'lowbit_requests_total{job="lowbit", model="burst", outcome="queue_full"}', values: 0x4 500x15}
    alert_rule_test:
      - {alertname: LowbitOverloaded, eval_time: 10m, exp_alerts: []}
      - alertname: LowbitOverloaded
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: lowbit, model: m}
            exp_annotations:
              summary: m refuses 25% of requests; add CPUs or replicas.
      - {alertname: LowbitRequestsFailing, eval_time: 16m, exp_alerts: []}

  - name: a tenth of requests wait long, or a hundredth
    interval: 1m
    input_series:
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="m", le="1.0"}', values: 0+90x20}
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="m", le="2.5"}', values: 0+100x20}
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="m", le="+Inf"}', values: 0+100x20}
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="quick", le="1.0"}', values: 0+99x20}
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="quick", le="2.5"}', values: 0+100x20}
      - {series: 'lowbit_queue_duration_seconds_bucket{job="lowbit", model="quick", le="+Inf"}', values: 0+100x20}
    alert_rule_test:
      - {alertname: LowbitQueueSlow, eval_time: 10m, exp_alerts: []}
      - alertname: LowbitQueueSlow
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, job: lowbit, model: m}
            exp_annotations:
              summary: Requests to m wait over a second for a worker; add CPUs or replicas.

  - name: workers keep dying, or one died
    interval: 1m
    input_series:
      - {series: 'lowbit_worker_deaths_total{job="lowbit", model="m"}', values: 0x15 1+1x10}
      - {series: 'lowbit_worker_deaths_total{job="lowbit", model="once"}', values: 0x15 1x10}
    alert_rule_test:
      - {alertname: LowbitWorkersDying, eval_time: 16m, exp_alerts: []}
      - alertname: LowbitWorkersDying
        eval_time: 22m
        exp_alerts:
          - exp_labels: {severity: warning, job: lowbit, model: m}
            exp_annotations:
              summary: Workers of m keep dying; check the memory limit and the server's log.

  - name: jobs wait and none finishes, or another replica works through them
    interval: 1m
    input_series:
      - {series: 'lowbit_jobs_unfinished{job="lowbit", instance="a", model="m", state="queued"}', values: 7x90}
      - {series: 'lowbit_jobs_finished_total{job="lowbit", instance="a", model="m"}', values: 0+1x10 10x80}
      - {series: 'lowbit_jobs_unfinished{job="lowbit", instance="a", model="never", state="queued"}', values: 0x10 1x80}
      - {series: 'lowbit_jobs_unfinished{job="lowbit", instance="a", model="busy", state="queued"}', values: 900x90}
      - {series: 'lowbit_jobs_finished_total{job="lowbit", instance="b", model="busy"}', values: 0+1x90}
      - {series: 'lowbit_jobs_unfinished{job="lowbit", instance="a", model="long", state="queued"}', values: 0x90}
      - {series: 'lowbit_jobs_unfinished{job="lowbit", instance="a", model="long", state="running"}', values: 1x90}
    alert_rule_test:
      - {alertname: LowbitJobsStalled, eval_time: 65m, exp_alerts: []}
      - alertname: LowbitJobsStalled
        eval_time: 80m
        exp_alerts:
          - exp_labels: {severity: warning, job: lowbit, model: m}
            exp_annotations:
              summary: Jobs for m wait and none has finished for an hour; check the model and the job database.
          - exp_labels: {severity: warning, job: lowbit, model: never}
            exp_annotations:
              summary: Jobs for never wait and none has finished for an hour; check the model and the job database.
