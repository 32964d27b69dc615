"""Runs a script executor on either transport."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import gevent

from harness.transports import grpcio, http2


def run_with_grpcio(executor, endpoint):
    asyncio.run(grpcio.run_executor(executor, endpoint))


def run_with_http2(executor, endpoint):
    pool = http2.Pool(endpoint, http2.Pacer())
    call = pool.open(executor.call_spec.method, executor.call_spec.metadata, executor)
    executor.start(call, time.monotonic())
    call.wait()
    pool.close()
    gevent.get_hub().destroy(destroy_loop=True)


def run_in_thread(transport, executor, endpoint):
    """A new thread has its own event loop and its own gevent hub."""
    with ThreadPoolExecutor(1) as thread_pool:
        thread_pool.submit(transport, executor, endpoint).result(60)
