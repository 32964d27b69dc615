"""Polling with a timeout."""

import time

TIMEOUT_S = 30


def wait_until(condition, sleep=time.sleep, interval_s=0.02):
    """Return the first truthy result of `condition`. Greenlets pass gevent.sleep as `sleep`."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was false for {TIMEOUT_S} s"
        sleep(interval_s)
    return result
