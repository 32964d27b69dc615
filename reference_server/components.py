"""The components shared by the services of one server."""

from dataclasses import dataclass

from reference_server.hedge import Chain
from reference_server.languages import Languages
from reference_server.limits import StreamLimiter
from reference_server.profiles.registry import ProfileRegistry
from reference_server.recogniser import Recogniser


@dataclass(frozen=True)
class ServerComponents:
    engine: str  # contains "simulated" if the recogniser or the tiers are
    recogniser: Recogniser
    chain: Chain
    speech_languages: Languages
    text_languages: Languages
    profiles: ProfileRegistry
    limiter: StreamLimiter
    idle_timeout_s: float
