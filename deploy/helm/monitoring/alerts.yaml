# The first two rules expect "lowbit" in the scrape job's name, as the chart and the Compose file have it.
groups:
  - name: lowbit
    rules:
      - alert: LowbitDown
        expr: max by (namespace, job) (up{job=~".*lowbit.*"}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} answers; read the servers' logs.

      - alert: LowbitMissing
        expr: absent(up{job=~".*lowbit.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus has no lowbit target; check that its pods exist and are selected.

      - alert: LowbitModelNotReady
        expr: min by (namespace, job, model, version) (lowbit_model_ready) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Version {{ $labels.version }} of {{ $labels.model }} is down on a replica; its /ready route says why.

      # Callers' own mistakes do not count, and overload has a rule of its own.
      - alert: LowbitRequestsFailing
        expr: |
          sum by (namespace, job, model) (
            rate(lowbit_requests_total{outcome=~"internal|not_ready|deadline_exceeded|worker_crashed"}[5m])
          ) / sum by (namespace, job, model) (rate(lowbit_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests to {{ $labels.model }} fail; the dashboard has the codes."

      - alert: LowbitOverloaded
        expr: |
          sum by (namespace, job, model) (rate(lowbit_requests_total{outcome="queue_full"}[5m]))
          / sum by (namespace, job, model) (rate(lowbit_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} refuses {{ $value | humanizePercentage }} of requests; add CPUs or replicas."

      - alert: LowbitQueueSlow
        expr: |
          histogram_quantile(0.95,
            sum by (namespace, job, model, le) (rate(lowbit_queue_duration_seconds_bucket[5m]))
          ) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests to {{ $labels.model }} wait over a second for a worker; add CPUs or replicas.

      - alert: LowbitWorkersDying
        expr: sum by (namespace, job, model) (increase(lowbit_worker_deaths_total[15m])) > 3
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.model }} keep dying; check the memory limit and the server's log.

      # A long queue is what jobs are for; one that does not move is not.
      - alert: LowbitJobsStalled
        expr: |
          max by (namespace, job, model) (lowbit_jobs_unfinished{state="queued"}) > 0
          unless sum by (namespace, job, model) (increase(lowbit_jobs_finished_total[5m])) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Jobs for {{ $labels.model }} wait and none has finished for an hour; check the model and the job database.
