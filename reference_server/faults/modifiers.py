"""Decorators that convert a function to a Modifier, which wraps one server component."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, cast

import msgspec
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

from hibiki_assets.protos import private_pool
from reference_server.components import ServerComponents
from reference_server.extension import Extension
from reference_server.faults.registry import Modifier
from reference_server.messages import SCHEMA, Message
from reference_server.profiles.profile import Profile
from reference_server.profiles.registry import ProfileRegistry
from reference_server.recogniser import Listener, Recogniser, Session, SessionOptions, Update
from reference_server.server.grpc_server import Service
from reference_server.translator import Pair

# The names of Extension's public instance methods.
_HOOKS = tuple(
    name
    for name, member in vars(Extension).items()
    if inspect.isfunction(member) and not name.startswith("_")
)

# The messages that replace a message. None forwards the original, which may be modified.
Replacement = Sequence[Message] | None


def resolve_replacement(replacement: Replacement, message: Message) -> Sequence[Message]:
    return (message,) if replacement is None else replacement


def increment_counter(counters: dict[str, Any], name: str) -> int:
    """Adds 1 to `counters[name]`, which starts at 0, and returns the new value."""
    counters[name] = counters.get(name, 0) + 1
    return int(counters[name])


def wrap_hook(hook: str) -> Callable[[Callable[..., Any]], Modifier]:
    """Convert a function to an Extension whose method `hook` is that function."""

    def decorate(function: Callable[..., Any]) -> Modifier:
        members = {hook: staticmethod(function), "__doc__": function.__doc__}
        return type(function.__name__, (Extension,), members)

    return decorate


def with_options(change: Callable[[Namespace], None]) -> Modifier:
    """Modify the options before the server is assembled."""

    @wraps(change)
    def create_extension(options: Namespace) -> Extension:
        change(options)
        return Extension(options)

    return create_extension


def combine_with(*others: Modifier) -> Callable[[Modifier], Modifier]:
    """Apply `others` in addition to the decorated modifier."""

    def decorate(main: Modifier) -> Modifier:
        @wraps(main, updated=())
        def create_extension(options: Namespace) -> Extension:
            combined, members = Extension(options), [create(options) for create in (*others, main)]
            for hook in _HOOKS:
                setattr(combined, hook, partial(_apply_hooks, members, hook))
            return combined

        return create_extension

    return decorate


def _apply_hooks(
    extensions: Sequence[Extension], hook: str, component: object, *args: object
) -> object:
    for extension in extensions:
        component = getattr(extension, hook)(component, *args)
    return component


class Proxy:
    """Delegates every attribute that a subclass does not define to `inner`."""

    def __init__(self, inner: Any) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)


@dataclass
class RecognitionState:
    """The state of one recognition session before the current update."""

    last_end: int | None = None  # end sample of the last word
    data: dict[str, Any] = field(default_factory=dict)


def on_recognition(change: Callable[[RecognitionState, Update], Update]) -> Modifier:
    """Modify recogniser updates, which affects both sentences and live rows."""

    class ListenerProxy(Proxy):
        def __init__(self, inner: Listener) -> None:
            super().__init__(inner)
            self.state = RecognitionState()

        def on_update(self, update: Update) -> None:
            self.inner.on_update(change(self.state, update))
            if update.words:
                self.state.last_end = update.words[-1].end

    class RecogniserProxy(Proxy):
        def open(self, options: SessionOptions, listener: Listener) -> Session:
            return cast(Session, self.inner.open(options, ListenerProxy(listener)))

    @wraps(change)
    def wrap_recogniser(inner: Recogniser) -> Recogniser:
        return RecogniserProxy(inner)

    return wrap_hook("wrap_recogniser")(wrap_recogniser)


def with_profile(changes: Callable[[], Mapping[str, Any]]) -> Modifier:
    """Override the returned fields in every pair's profile."""

    class ProfilesProxy(Proxy):
        async def get(self, pair: Pair) -> Profile:
            return msgspec.structs.replace(cast(Profile, await self.inner.get(pair)), **changes())

    @wraps(changes)
    def wrap_profiles(inner: ProfileRegistry) -> ProfileRegistry:
        return cast(ProfileRegistry, ProfilesProxy(inner))

    return wrap_hook("wrap_profiles")(wrap_profiles)


def with_schema(change: Callable[[FileDescriptorProto], None]) -> Modifier:
    """Modify the schema used for reflection and for parsing requests."""

    @wraps(change)
    def wrap_services(services: list[Service], components: ServerComponents) -> list[Service]:
        file = FileDescriptorProto.FromString(SCHEMA.serialized_pb)
        change(file)
        pool = private_pool([file])
        return [
            Service(pool.FindServiceByName(service.descriptor.full_name), service.methods)
            if service.descriptor.file.name == SCHEMA.name
            else service
            for service in services
        ]

    return wrap_hook("wrap_services")(wrap_services)


def find_field(file: FileDescriptorProto, name: str) -> FieldDescriptorProto:
    """Return the field `name`, such as "AudioChunk.pcm"."""
    message, _, field_name = name.partition(".")
    fields = next(item.field for item in file.message_type if item.name == message)
    return next(item for item in fields if item.name == field_name)
