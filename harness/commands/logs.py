"""Redacts the harness's log records before any handler, including a caller's, formats them."""

import logging

from harness.support.redaction import escape_control_characters, redact_untrusted


class _RedactingHandler(logging.Handler):
    """Modifies each record in place. A logger's filter would miss the records of its children."""

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)  # includes any traceback
        record.msg, record.args = escape_control_characters(redact_untrusted(text)), ()
        record.exc_info = record.exc_text = record.stack_info = None


_HANDLER = _RedactingHandler()


def redact_log_records() -> None:
    """Call this before adding another handler to the `harness` logger. It is idempotent."""
    logging.getLogger("harness").addHandler(_HANDLER)
