"""Builds the server's components and services from its options."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial

from reference_server.components import ServerComponents
from reference_server.extension import Extension
from reference_server.hedge import Chain, HedgedChain
from reference_server.languages import LANGUAGES, Languages
from reference_server.limits import StreamLimiter
from reference_server.messages import Handler
from reference_server.pipeline.handler import translate_stream
from reference_server.pipeline.service import build_translation_service
from reference_server.profiles.profile import Profile
from reference_server.profiles.registry import ProfileRegistry, Store
from reference_server.recogniser import AUTO, Recogniser
from reference_server.server.grpc_server import Service
from reference_server.translator import Translator


def assemble_server(
    options: Namespace, extensions: Sequence[Extension]
) -> tuple[ServerComponents, list[Service]]:
    """Block while models load. Call this before the event loop starts."""
    profiles = ProfileRegistry(_open_store(options), Profile(hedge_delay_s=options.hedge_delay))
    tiers = _open_tiers(options)
    recogniser = _open_recogniser(options)
    limiter = StreamLimiter(options.max_streams)
    for extension in extensions:
        recogniser = extension.wrap_recogniser(recogniser)
        tiers = extension.wrap_tiers(tiers)
        limiter = extension.wrap_limiter(limiter)
        profiles = extension.wrap_profiles(profiles)

    chain: Chain = HedgedChain(tiers, options.translate_timeout)
    for extension in extensions:
        chain = extension.wrap_chain(chain, tiers)

    components = ServerComponents(
        engine=options.engine,
        recogniser=recogniser,
        chain=chain,
        speech_languages=Languages(tiers, recogniser.languages),
        text_languages=Languages(tiers, LANGUAGES | {AUTO}),
        profiles=profiles,
        limiter=limiter,
        idle_timeout_s=options.idle_timeout,
    )
    handler: Handler = partial(translate_stream, components)
    for extension in extensions:
        handler = extension.wrap_handler(handler, components)

    services = [build_translation_service(components, handler)]
    for extension in extensions:
        services = extension.wrap_services(services, components)
    return components, services


# Engines and stores are imported lazily: most load slowly, and some are optional extras.


def _open_recogniser(options: Namespace) -> Recogniser:
    if options.recogniser == "simulated":
        from reference_server.engines.simulated.recogniser import SimulatedRecogniser

        return SimulatedRecogniser()
    if options.recogniser == "transcribe":
        from reference_server.engines import transcribe
        from reference_server.engines.aws.clients import resolve_region

        return transcribe.open_recogniser(resolve_region(options.aws_region))
    from reference_server.engines import local

    return local.open_recogniser(options.whisper_model, options.allow_whisper_model, options.device)


def _open_tiers(options: Namespace) -> Sequence[Translator]:
    if options.tiers == "simulated":
        from reference_server.engines.simulated.tiers import SimulatedTier

        return [SimulatedTier(delay_s) for delay_s in options.tier_delays]
    if options.tiers == "aws":
        from reference_server.engines.aws.tiers import open_tiers

        return open_tiers(options.aws_region, options.sonnet_model, options.nova_model)
    from reference_server.engines import local

    return [local.open_translator(options.translation_model, options.device)]


def _open_store(options: Namespace) -> Store:
    if options.profiles.startswith("dynamodb:"):
        from reference_server.profiles.dynamodb import DynamoDbStore

        return DynamoDbStore(options.profiles.removeprefix("dynamodb:"), options.aws_region)
    from reference_server.profiles.sqlite import SqliteStore

    return SqliteStore(options.profiles)
