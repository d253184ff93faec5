from lowbit.serving.scheduling.job_clock import JobClock


def test_pieces_add_up_but_neither_overlaps_nor_gaps_count():
    clock = JobClock(limit_seconds=6)
    for started_at, now in [(10, 12), (10, 13), (11, 14), (100, 101)]:
        clock.count(started_at, now)
    assert (clock.seconds, clock.is_up) == (5, False)
    clock.count(100, 102)
    assert (clock.seconds, clock.is_up) == (6, True)
