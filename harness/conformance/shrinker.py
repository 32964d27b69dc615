"""Minimises a failing input by testing batches of edits concurrently.

Each test takes seconds, since audio is sent in real time. Hypothesis's shrinker would run hundreds
of tests sequentially.
"""

from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, batched, compress
from typing import Any

import msgspec

from harness.protocol.input_model import InputSpace
from harness.support.config_files import KeyPath

# New values by key path in an input's builtin form. None removes an item or restores a default.
Edits = Mapping[KeyPath, int | None]


class Shrinker[Input]:
    """`smallest` is always an input that failed, so `run` may be cancelled at any time."""

    def __init__(
        self,
        source: Input,
        check_failures: Callable[[Sequence[Input]], Awaitable[Sequence[bool]]],
        space: InputSpace[Input],
        batch_size: int,
    ) -> None:
        self.smallest = source
        self._check_failures = check_failures
        self._space = space
        self._batch_size = batch_size
        self._failure_cache: dict[bytes, bool] = {}  # by encoded input

    async def run(self, guesses: Iterable[Input] = ()) -> None:
        """`guesses` are tested first, and the first that fails replaces the input."""
        for batch in batched(guesses, self._batch_size, strict=False):
            if failing := list(compress(batch, await self._check_failures(batch))):
                self.smallest = failing[0]
                break
        while True:
            original = self.smallest
            await self._try_each_edit(original)
            if self.smallest is original:
                return

    async def _try_each_edit(self, original: Input) -> None:
        timed_edits = [
            (self._space.get_duration_s(source), edit)
            for edit in _generate_edits(msgspec.to_builtins(original))
            if (source := self._edit_input(original, edit)) is not None
        ]
        # The edits that save most time come first, as they shorten every later test.
        single_edits = [edit for _, edit in sorted(timed_edits, key=lambda pair: pair[0])]
        accepted: Edits = {}
        for batch in batched(single_edits, self._batch_size, strict=False):
            failures = await self._run_candidates(original, [{**e, **accepted} for e in batch])
            # Edits that preserve the failure separately may not preserve it in combination.
            combined = list(
                accumulate(
                    compress(batch, failures), lambda base, edit: {**edit, **base}, initial=accepted
                )
            )
            for candidates in (combined[1:2], combined[2:]):  # combined[1] is a cached failure
                for edits in compress(candidates, await self._run_candidates(original, candidates)):
                    if (source := self._edit_input(original, edits)) is not None:
                        accepted, self.smallest = edits, source

    async def _run_candidates(self, original: Input, candidates: Sequence[Edits]) -> list[bool]:
        sources = [self._edit_input(original, edits) for edits in candidates]
        keys = [msgspec.json.encode(source) for source in sources]
        if untested := {
            key: source
            for key, source in zip(keys, sources, strict=True)
            if source is not None and key not in self._failure_cache
        }:
            failures = await self._check_failures(list(untested.values()))
            self._failure_cache |= zip(untested, failures, strict=True)
        return [self._failure_cache.get(key, False) for key in keys]

    def _edit_input(self, source: Input, edits: Edits) -> Input | None:
        return self._space.parse_input(_apply_edits(msgspec.to_builtins(source), edits, ()))


def _generate_edits(value: Any, key_path: KeyPath = ()) -> Iterator[Edits]:
    if isinstance(value, dict | list | tuple):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield {(*key_path, key): None}
            yield from _generate_edits(child, (*key_path, key))
    elif type(value) is int and (rounded := round(value, 1 - len(str(value)))) != value:
        yield {key_path: rounded}


def _apply_edits(value: Any, edits: Edits, key_path: KeyPath) -> Any:
    if not isinstance(value, dict | list | tuple):
        return edits.get(key_path, value)
    children = value.items() if isinstance(value, dict) else enumerate(value)
    edited = {
        key: _apply_edits(child, edits, (*key_path, key))
        for key, child in children
        if edits.get((*key_path, key), True) is not None
    }
    return edited if isinstance(value, dict) else list(edited.values())
