import logging
import time

from ray_caption import progress


def test_a_job_that_has_not_begun_says_so(monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0.01)
    with caplog.at_level(logging.INFO, "ray_caption"), progress.meter("Working", 5):
        for _ in range(1000):
            if not caplog.messages:
                time.sleep(0.01)
    assert caplog.messages[0] == "Working 0/5 images, starting"
