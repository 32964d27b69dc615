"""A recording listener and call helpers for the HTTP/2 tests."""

from functools import partial

import gevent

from harness.support.addresses import Endpoint
from harness.transports.http2 import Pacer, Pool
from tests.support import waiting

TIMEOUT_S = 30


class RecordingListener:
    def __init__(self):
        self.headers = None
        self.messages = []
        self.closes = []

    def advance(self, now):
        return now + TIMEOUT_S

    def on_headers(self, now, headers):
        self.headers = headers

    def on_message(self, now, message):
        self.messages.append(message)
        return False

    def on_close(self, now, code, details, by):
        self.closes.append((code, details, by))
        self.code, self.details, self.by = code, details, by


def create_pool(port, host="127.0.0.1", tls=None, **options):
    return Pool(Endpoint(host, port, tls), Pacer(), **options)


def start_call(pool, method="Echo", send=(), metadata=(), listener=None):
    listener = listener or RecordingListener()
    listener.call = pool.open(f"/test.Peer/{method}", metadata, listener)
    for message in send:
        listener.call.send(message)
    return listener


def finish_call(listener):
    with gevent.Timeout(TIMEOUT_S, AssertionError("The call did not end.")):
        listener.call.wait()
    assert len(listener.closes) == 1
    return listener


def run_call(pool, method="Echo", send=(), metadata=()):
    listener = start_call(pool, method, send, metadata)
    listener.call.half_close()
    return finish_call(listener)


wait_until = partial(waiting.wait_until, sleep=gevent.sleep, interval_s=0.002)
