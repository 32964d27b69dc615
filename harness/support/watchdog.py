"""Stops a process group when standard input closes, which happens however the harness exits.

It runs as a script with no site-packages, so it imports only the standard library.
"""

import contextlib
import os
import signal
import sys
import time


def stop_group_at_eof(group_id: int, timeout_s: float) -> None:
    sys.stdin.read()
    deadline = time.monotonic() + timeout_s
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group_id, signal.SIGTERM)
        while time.monotonic() < deadline:
            time.sleep(0.05)
            os.killpg(group_id, 0)  # raises once the group is empty
        os.killpg(group_id, signal.SIGKILL)


if __name__ == "__main__":
    stop_group_at_eof(int(sys.argv[1]), float(sys.argv[2]))
