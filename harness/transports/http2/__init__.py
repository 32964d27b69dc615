"""A gRPC client for load tests, on gevent's hub. It works with or without monkey-patching.

    pacer = Pacer()                    # one per process, created after any fork
    pool = Pool(endpoint, pacer, streams_per_connection=1)

    # In one greenlet per stream. Only `open` and `wait` block, and only that greenlet.
    call = pool.open("/package.Service/Method", metadata, listener)
    listener.start(call, monotonic())  # no listener method runs until this greenlet yields
    try:
        call.wait()                    # returns after `on_close`; raises the listener's exception
    finally:
        call.cancel()                  # in case the greenlet was killed

Listeners run on the hub, so they must not block. A listener is never re-entered from its own call
to `send`, `cancel` or `drop`, and is not called after `on_close`.

`pacer.paused_s` measures stalls of this process. `pool.stats` measures the time that calls were
blocked by flow control or by a full socket. Both are running totals.
"""

from harness.transports.http2.connection import Stream
from harness.transports.http2.framing import ConnectError, LocalError
from harness.transports.http2.pacer import Pacer
from harness.transports.http2.pool import Pool
from harness.transports.http2.sockets import TransportStats

__all__ = ["ConnectError", "LocalError", "Pacer", "Pool", "Stream", "TransportStats"]
