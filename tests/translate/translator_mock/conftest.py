import pytest

from tests.support.hedge import run_tiers_command


@pytest.fixture(scope="module")
def mock_url():
    with run_tiers_command("--primary=0", "--secondary=0", "--tertiary=0") as variables:
        yield variables["AWS_ENDPOINT_URL"]
