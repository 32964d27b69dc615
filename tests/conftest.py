import os
import signal

import pytest
from hypothesis import settings

from tests.support.server import make_server_environment, run_server

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Nothing that a test starts may find real AWS credentials, or a target that a user has set.
_environment = make_server_environment()
os.environ.clear()
os.environ.update(_environment)
os.environ.pop("HIBIKI_TRANSLATE_GRPC", None)
# A background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def reference_address():
    """A sound reference server on the simulated engine."""
    with run_server("--log-level=warning") as server:
        yield server.address
