"""`serve --fault NAME` and `serve --list-faults`."""

import sys
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches
from typing import TYPE_CHECKING

from reference_server.extension import Extension

if TYPE_CHECKING:
    from reference_server.faults.registry import Case

# The registry imports the entire server, so it is imported only if one of the options is used.


def add_fault_options(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("faults")
    group.add_argument(
        "--fault",
        metavar="NAME",
        type=_find_case,
        action="append",
        default=[],
        help="inject this fault, or enable this legal variant; repeatable",
    )
    group.add_argument(
        "--list-faults",
        nargs="?",
        const="text",
        choices=["text", "json"],
        action=_ListFaultsAction,
        help="describe every fault and variant, and exit",
    )


def create_fault_extensions(options: Namespace) -> list[Extension]:
    """Apply these after all other extensions, so that a fault can wrap what those add."""
    return [case.modifier(options) for case in _get_selected_cases(options)]


def format_fault_banner(options: Namespace) -> list[str]:
    return [
        f"  {'VARIANT' if info.kind == 'variant' else 'FAULT'} {info.name}: {info.summary}"
        for info in (case.info for case in _get_selected_cases(options))
    ]


def _get_selected_cases(options: Namespace) -> Sequence[Case]:
    return list(dict.fromkeys(options.fault))


def _find_case(name: str) -> Case:
    from reference_server.faults.registry import load_cases

    if name not in load_cases():
        matches = get_close_matches(name, load_cases(), n=1)
        hint = f"Did you mean '{matches[0]}'? " if matches else ""
        raise ArgumentTypeError(
            f"unknown fault {name!r}. {hint}`hibiki-harness serve --list-faults` lists them."
        )
    return load_cases()[name]


class _ListFaultsAction(Action):
    def __call__(self, parser: ArgumentParser, _: Namespace, style: object, *__: object) -> None:
        from reference_server.faults import registry

        listing = registry.as_json() if style == "json" else registry.as_text()
        with suppress(BrokenPipeError), sys.stdout:  # for example, piped to `head`
            print(listing)
        parser.exit()
