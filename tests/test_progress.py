import logging
import time

import pytest

from ray_caption import progress


def test_a_job_that_has_not_begun_says_so(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    with caplog.at_level(logging.INFO, "ray_caption"), progress.meter("Working", 5):
        for _ in range(1000):
            if not caplog.messages:
                time.sleep(0.01)
    assert caplog.messages[0] == "Working 0/5 images, starting"


def test_workers_that_deliver_together_do_not_inflate_the_rate(monkeypatch):
    shown, rates = progress.Meter("Working", 640, "images"), []
    for number in range(12):  # Four workers, each with a block of 16 every 4 seconds
        now = 30 + 4 * (number // 4) + 0.05 * (number % 4)
        monkeypatch.setattr(progress.time, "monotonic", lambda now=now: now)
        shown.update(16 * (number + 1))
        rates.append(shown.rate())
    assert rates[:4] == [None] * 4
    assert max(rates[4:]) == pytest.approx(16) == rates[-1]


def test_a_meter_moves_between_updates_and_never_back():
    shown, lines = progress.Meter("Working", 640, "images"), []
    for under_way in (0, 16, 48, 0):
        shown.poll = lambda count=under_way: count
        lines.append(shown.describe())
    assert lines == ["0/640 images, starting", "16/640 images", "48/640 images", "48/640 images"]
