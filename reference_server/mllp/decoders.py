"""The DecoderProvider interface, and its implementation for this server's recogniser."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Protocol

from reference_server.components import ServerComponents
from reference_server.messages import Message
from reference_server.mllp.stream import TranscribeStream


@dataclass(frozen=True)
class System:
    tag: str  # equal tags on different providers identify one system
    language: str
    language_name: str


@dataclass(frozen=True)
class Decoder:
    engine: str
    run: Callable[[AsyncIterator[Message]], AsyncGenerator[Message]]


class NoDecoderError(Exception):
    """The provider cannot accept the stream. The pool tries the next provider."""


class DecoderProvider(Protocol):
    """A set of decoders shared by all of its `systems`."""

    @property
    def systems(self) -> Mapping[str, System]: ...

    @property
    def total(self) -> int: ...

    @property
    def available(self) -> int: ...

    def acquire_decoder(self, system: System) -> AbstractAsyncContextManager[Decoder]: ...


class LocalDecoderProvider:
    """This server's stream slots, shared with TranslateStream."""

    def __init__(self, components: ServerComponents, languages: Mapping[str, str]) -> None:
        self._components = components
        systems = (
            System(f"{components.recogniser.name}-{c}", c, name) for c, name in languages.items()
        )
        self.systems = {system.tag: system for system in systems}

    @property
    def total(self) -> int:
        return self._components.limiter.limit

    @property
    def available(self) -> int:
        return max(0, self.total - self._components.limiter.active)

    @asynccontextmanager
    async def acquire_decoder(self, system: System) -> AsyncIterator[Decoder]:
        if not self.available:
            raise NoDecoderError
        with self._components.limiter.acquire_slot():
            yield Decoder(
                self._components.engine,
                TranscribeStream(self._components.recogniser, system.language).run,
            )
