"""Generates a reproducible sequence of streams from a protocol's Hypothesis strategy."""

import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
from hypothesis import given, settings
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.strategies import SearchStrategy

from harness.protocol.input_model import InputSpace
from harness.protocol.steps import StreamSpec

CHOICE_BYTES = 4096
MAX_DURATION_S = 9  # of a generated stream


@dataclass
class StreamSpace(InputSpace[StreamSpec]):
    # A stream is skipped if the target lacks one of its `get_implied_needs`.
    streams: SearchStrategy[StreamSpec]
    stream_type: type[StreamSpec]
    compute_duration_s: Callable[[Any], float]
    essential: tuple[str, ...]

    def generate_inputs(self, seed: int) -> Iterator[StreamSpec]:
        """Hypothesis's engine would run the streams serially, and adds constants from the loaded
        modules. `fuzz_one_input` with seeded bytes does neither.
        """
        generated: list[StreamSpec] = []

        @settings(database=None)
        @given(self.streams)
        def collect_stream(stream: StreamSpec) -> None:
            generated.append(stream)

        random_generator = random.Random(seed)
        while True:
            collect_stream.hypothesis.fuzz_one_input(random_generator.randbytes(CHOICE_BYTES))  # type: ignore[attr-defined]
            if generated:
                yield generated.pop()

    def parse_input(self, builtins: Any) -> StreamSpec | None:
        try:
            stream = msgspec.convert(builtins, self.stream_type)
        except msgspec.ValidationError:
            return None
        return None if any(stream.find_validation_errors(Path())) else stream

    def build_streams(self, source: StreamSpec) -> tuple[StreamSpec, ...]:
        return (source,)

    def get_duration_s(self, source: StreamSpec) -> float:
        return self.compute_duration_s(source)


@contextmanager
def use_temporary_caches() -> Iterator[None]:
    """By default, Hypothesis writes its caches to the working directory."""
    with tempfile.TemporaryDirectory(prefix="hibiki-hypothesis-") as directory:
        set_hypothesis_home_dir(directory)
        try:
            yield
        finally:
            set_hypothesis_home_dir(None)
