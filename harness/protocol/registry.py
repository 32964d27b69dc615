"""Loads a protocol by name from the module that `PROTOCOLS` lists."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.protocol.base import Protocol

PROTOCOLS = {"translate": "harness.translate.protocol", "mllp": "harness.mllp.protocol"}
DEFAULT_PROTOCOL = "translate"


def load_protocol(name: str) -> Protocol:
    protocol: Protocol = import_module(PROTOCOLS[name]).create()
    return protocol


def get_protocol_option_types() -> dict[str, type]:
    """The type of each protocol's table in a target file, by protocol name."""
    return {name: load_protocol(name).options_type for name in PROTOCOLS}
