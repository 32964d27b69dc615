"""Conforming servers on other gRPC and AWS stacks pass the quick suite with default settings."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.stacks import COMMANDS, check_stack, find_nginx, require_node_packages

pytestmark = pytest.mark.slow

NGINX_DIRECTIVES = {"direct": None, "nginx": "client_max_body_size 0;"}
SETUPS = {
    f"{stack}-{route}": (stack, directives)
    for stack in COMMANDS
    for route, directives in NGINX_DIRECTIVES.items()
}
# boto3 cannot cancel a request, and this server calls Nova and Translate through it.
ALLOWED_WARNINGS = {"grpc-js": set(), "anthropic": {"hedge.losers-dropped"}}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The checks run concurrently, because each spends most of its time pacing audio."""
    require_node_packages()
    find_nginx()
    directory = tmp_path_factory.mktemp("stacks")
    setups = SETUPS | {"default-nginx": ("grpc-js", "")}

    def check(name):
        stack, directives = setups[name]
        options = ["--skip=speech"]  # the recognisers are mocks
        if name == "default-nginx":  # this part of the quick suite saves shrinking other failures
            options.append("--only=over-one-mebibyte")
        return check_stack(stack, directory / name, *options, nginx_directives=directives)

    with ThreadPoolExecutor(len(setups)) as pool:
        return dict(zip(setups, pool.map(check, setups), strict=True))


@pytest.mark.parametrize("name", SETUPS)
def test_server_passes_and_its_hedge_is_evaluated(runs, name):
    run = runs[name]
    assert run.code == 0, run.text
    assert run.with_outcome("warn") <= ALLOWED_WARNINGS[SETUPS[name][0]], run.text
    hedge_outcomes = {
        rule["outcome"]
        for rule in run.result["rules"]
        if rule["id"].startswith("hedge.") and rule["level"] == "must"
    }
    assert hedge_outcomes == {"pass"}, run.text


def test_nginx_with_its_default_body_limit_fails(runs):
    run = runs["default-nginx"]
    assert (run.code, run.rules["lifecycle.no-size-limit"]) == (1, "fail"), run.text
    assert "client_max_body_size" in run.text
