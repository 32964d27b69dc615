import logging

from harness.commands.logs import redact_log_records
from harness.support.redaction import enter_redaction_scope, register_secret


def test_a_root_handler_receives_redacted_records(caplog):
    redact_log_records()
    with enter_redaction_scope():
        register_secret(secret := "s3cr3t-t0ken")
        try:
            raise ValueError(f"rejected {secret}")
        except ValueError:
            logging.getLogger("harness.child").exception("Sent %s\x1b[2J", secret)
    assert r"Sent ***\x1b[2J" in caplog.text
    assert "ValueError: rejected ***" in caplog.text
    assert secret not in caplog.text
