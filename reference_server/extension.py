"""Hooks that wrap the server's components and add options and services."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # `--help` imports extensions, so avoid slow imports
    from reference_server.components import ServerComponents
    from reference_server.hedge import Chain
    from reference_server.limits import StreamLimiter
    from reference_server.messages import Handler
    from reference_server.profiles.registry import ProfileRegistry
    from reference_server.recogniser import Recogniser
    from reference_server.server.grpc_server import Service
    from reference_server.translator import Translator


class Extension:
    """Each hook receives a component and returns its replacement, or raises SetupError.

    Pass the class to cli.main(), or list it in cli.EXTENSIONS.
    """

    @staticmethod
    def add_options(parser: ArgumentParser) -> None:
        """Add options to `serve`."""

    def __init__(self, options: Namespace) -> None:
        self.options = options

    def wrap_recogniser(self, recogniser: Recogniser) -> Recogniser:
        return recogniser

    def wrap_tiers(self, tiers: Sequence[Translator]) -> Sequence[Translator]:
        return tiers

    def wrap_chain(self, chain: Chain, tiers: Sequence[Translator]) -> Chain:
        return chain

    def wrap_limiter(self, limiter: StreamLimiter) -> StreamLimiter:
        return limiter

    def wrap_profiles(self, profiles: ProfileRegistry) -> ProfileRegistry:
        return profiles

    def wrap_handler(self, handler: Handler, components: ServerComponents) -> Handler:
        return handler

    def wrap_services(self, services: list[Service], components: ServerComponents) -> list[Service]:
        """Return the services on the gRPC port, excluding health and reflection."""
        return services
