"""Scheduling of idle tasks."""

from time import monotonic

import gevent

from harness.transports.http2 import Pacer


def test_idle_loop_runs_tasks_in_deadline_order_despite_exception(capsys):
    pacer, completed = Pacer(), []
    pacer.idle_tasks.add(lambda: completed.append("later"), monotonic() + 200)
    pacer.idle_tasks.add(lambda: 1 / 0, monotonic() + 150)
    pacer.idle_tasks.add(lambda: completed.append("sooner"), monotonic() + 100)
    assert not completed
    with gevent.Timeout(10):
        while len(completed) < 2:
            gevent.sleep(0.001)
    assert completed == ["sooner", "later"]
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_busy_loop_runs_overdue_tasks(monkeypatch):
    pacer, completed = Pacer(), []
    for deadline in (10, 11):
        pacer.idle_tasks.add(lambda deadline=deadline: completed.append(deadline), deadline)
    for now, expected in ((9.9, []), (10.1, [10]), (11.1, [10, 11])):
        monkeypatch.setattr("harness.transports.http2.pacer.monotonic", lambda t=now: t)
        pacer.run()
        assert completed == expected
