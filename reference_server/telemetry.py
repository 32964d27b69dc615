"""Logging by session_id, and Prometheus metrics. Neither includes transcript text."""

import logging
from contextvars import ContextVar

from prometheus_client import Counter, Gauge, Histogram

log = logging.getLogger("reference_server")
session_id: ContextVar[str | None] = ContextVar("session_id", default=None)

ACTIVE_STREAMS = Gauge("hibiki_active_streams", "Streams that occupy a slot")
STREAMS = Counter("hibiki_streams", "Finished streams, by gRPC status", ["code"])
AUDIO_SECONDS = Counter("hibiki_audio_seconds", "Audio accepted")
TIER_CALLS = Counter("hibiki_tier_calls", "Finished calls to a tier", ["tier", "outcome"])
TRANSLATION_SECONDS = Histogram(
    "hibiki_translation_seconds", "Translation latency, by translation_status", ["status"]
)


def log_to_stderr(level: str) -> None:
    def add_session(record: logging.LogRecord) -> bool:
        session = session_id.get()
        # session_id is client input, so quote and truncate it.
        record.session = "" if session is None else f"session_id={session[:128]!r} "
        return True

    handler = logging.StreamHandler()
    handler.addFilter(add_session)
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(session)s%(message)s"))
    logging.getLogger().addHandler(handler)
    log.setLevel(level.upper())
