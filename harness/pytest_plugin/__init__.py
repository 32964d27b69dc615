"""The pytest plugin. Every pytest run loads this module, so it imports the rest only on use."""

import argparse
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import pytest

from harness.commands.config import CheckConfig
from harness.commands.options import get_options

FLAG_PREFIX = "--hibiki-"
START_TIMEOUT_S = 120  # the simulated engine loads no model

# pytest's own selection (-k, -m) replaces --only.
_CHECK_OPTIONS = {
    name: option
    for name, option in get_options(CheckConfig).items()
    if option.flag and name != "only"
}
_HOST_FLAGS = ["--host", "-H"]


def pytest_addoption(parser: pytest.Parser) -> None:
    add_option = parser.getgroup("hibiki", "hibiki-harness conformance scenarios").addoption
    add_option("--hibiki-target", metavar="TARGET", help="run each scenario as a test of TARGET")
    for option in _CHECK_OPTIONS.values():
        settings = option.get_argparse_settings() | {"help": f"as check's --{option.flag}"}
        add_option(FLAG_PREFIX + option.flag, **settings)


@pytest.hookimpl(wrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser
) -> Generator[None, object, object]:
    with release_host_option(early_config, parser):
        return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "hibiki_fault(*names): inject faults into `hibiki_server`")
    values = {
        name: value
        for name, option in _CHECK_OPTIONS.items()
        if (value := config.getoption(FLAG_PREFIX + option.flag)) is not None
    }
    if (target := config.getoption("--hibiki-target")) is not None:
        from harness.pytest_plugin.collection import SuitePlugin

        plugin = SuitePlugin(config, {"target": target, **values})
        config.pluginmanager.register(plugin, "hibiki-suite")
    elif values:
        # Otherwise a CI job whose target variable is unset would pass without running a scenario.
        flag = _CHECK_OPTIONS[next(iter(values))].flag
        raise pytest.UsageError(f"{FLAG_PREFIX}{flag} needs --hibiki-target.")


@pytest.fixture
def hibiki_server(request: pytest.FixtureRequest) -> Iterator[ReferenceServer]:
    """The reference server on its simulated engine. The marker `hibiki_fault` injects faults."""
    faults = [name for mark in request.node.iter_markers("hibiki_fault") for name in mark.args]
    with run_reference_server(faults) as server:
        yield server


class ReferenceServer(NamedTuple):
    address: str  # host:port, for plaintext gRPC
    http_url: str  # for profiles, health and metrics


@contextmanager
def run_reference_server(faults: Iterable[str]) -> Iterator[ReferenceServer]:
    """The server inherits standard error, which pytest shows if the test fails."""
    from harness.support.addresses import LOOPBACK
    from harness.support.errors import SetupError
    from harness.support.subprocesses import build_server_command, open_supervised_server

    command = [*build_server_command("simulated"), *(f"--fault={name}" for name in faults)]
    with ExitStack() as stack:
        try:
            ready = stack.enter_context(open_supervised_server(command, START_TIMEOUT_S))
        except SetupError as error:
            pytest.fail(str(error), pytrace=False)
        yield ReferenceServer(
            f"{LOOPBACK}:{ready['port']}", f"http://{LOOPBACK}:{ready['http_port']}"
        )


# The harness depends on Locust, whose pytest plugin adds --host to every pytest run. A project
# whose conftest.py adds its own --host would then fail to start.
@contextmanager
def release_host_option(config: pytest.Config, parser: pytest.Parser) -> Iterator[None]:
    """Restore Locust's option afterwards, unless a conftest.py has added its own."""
    locust = config.pluginmanager.get_plugin("locust")
    is_removed = locust is not None and _remove_host_option(config, parser)
    yield
    if locust is not None and is_removed and not hasattr(config.option, "host"):
        with suppress(ValueError, argparse.ArgumentError):
            locust.pytest_addoption(parser)


def _remove_host_option(config: pytest.Config, parser: Any) -> bool:
    """pytest has no public API for this. Returns False if its internals differ."""
    try:
        options = parser._anonymous.options
        option = next(option for option in options if list(option.names()) == _HOST_FLAGS)
        if hasattr(parser, "optparser") and hasattr(option, "_action"):  # from pytest 9
            conflicts = [(name, option._action) for name in _HOST_FLAGS]
            parser.optparser._handle_conflict_resolve(None, conflicts)
    except AttributeError, StopIteration:
        return False
    options.remove(option)
    vars(config.option).pop("host", None)
    return True
