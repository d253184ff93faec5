from types import SimpleNamespace

import numpy as np
import pytest

from lowbit.serving.telemetry import metrics


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(metrics, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now))
    return clock


def test_percentiles_are_of_the_ten_seconds_up_to_the_latest_request(clock):
    recorded, slow = metrics.ModelMetrics(), np.linspace(0.19, 0.21, 50)
    assert recorded.request_seconds.percentiles([50]) == []
    for _ in range(5000):
        recorded.record_request("success", 0.008)
    clock.now += 1.1
    for seconds in slow:
        assert recorded.request_seconds.percentiles([50]) == [0.008] or clock.now >= 110
        recorded.record_request("success", seconds)
        clock.now += 0.2
    clock.now += 3600
    assert recorded.request_seconds.percentiles([50, 99]) == list(np.percentile(slow, [50, 99]))
    assert recorded.request_seconds.count == 5050


def test_requests_and_jobs_share_one_run_of_failures(clock):
    recorded = metrics.ModelMetrics()
    recorded.record_request("invalid_input", 0.001)
    recorded.record_job("inference_failed")
    clock.now += 3
    assert recorded.describe_failures() == {"count": 2, "last_code": "inference_failed", "seconds_ago": 3}
    recorded.record_job("success")
    assert recorded.describe_failures() is None
    assert recorded.outcomes == {"success": 0, "invalid_input": 1}
    assert recorded.job_outcomes == {"success": 1, "inference_failed": 1}
