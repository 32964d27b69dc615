"""Rules about LiveTranscriptUpdate. They apply only to a target that sends live updates."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from rapidfuzz import fuzz

from harness.audio.text_metrics import extract_last_letters, extract_letters, format_quoted
from harness.core.events import Closed
from harness.core.rules import AggregateViolation, Counts, on
from harness.translate.alignment import Arrival
from harness.translate.messages import LiveDetails
from harness.translate.rules.base import TranslateRule
from harness.translate.state import LiveChange, LiveCheckDue

NO_LIVE_UPDATES = "the target sent no LiveTranscriptUpdate with text"
NO_ROWS_TO_COMPARE = "requires live updates with committed rows, and sentences with source_text"
NO_RECOGNISED_TEXT = "requires live updates, and sentences whose source_text is recognised speech"
MAX_HISTORY = 16  # pending removals, rows or sentences that a rule stores
MAX_COMPARED_ROWS = 64  # the newest rows; an older row cannot be the trailing row
MIN_PERIODIC_HZ, MIN_ON_CHANGE_HZ, MAX_HZ = 2.5, 0.5, 15
MIN_SPEECH_FOR_RATE_S = 3
# Upper limits on a snapshot: a constant, plus a rate for each second of audio sent.
BASE_ROW_COUNT, MAX_ROWS_PER_S = 20, 10
BASE_CHARACTER_COUNT, MAX_CHARACTERS_PER_S = 1000, 100
MIN_SIMILARITY = 80  # out of 100

TIMEOUT_FACTOR = 2  # times stale_s; live.commit-leaves-flight warns at stale_s itself
POLL_INTERVAL_S = 0.5
MAX_TRACKED_COMMITS = 8
MAX_SAMPLES = 8  # of suffixes, and of the sentences before and after a commit
MIN_PARTIAL_SUFFIXES = 2  # one could be a row that lacks its sentence's last word


def format_last_rows(rows: Sequence[str]) -> str:
    return format_quoted(" | ".join(row[-200:] for row in rows[-3:])[-200:], 200)


@dataclass(slots=True)
class _RemovedText:
    """Text that was removed from the snapshot. This is legal only if a commit accounts for it."""

    at: float
    before: str
    after: str
    deduplicated: str  # `after`, without any stale copy of its last committed row
    is_prefix_removed: bool
    description: str
    reappeared_row: str = ""  # the row in which the text reappeared
    extended_row: str = ""  # that row, after it next grew

    def is_explained_by(self, source: str | None) -> bool:
        if source is None:
            return True
        if self.extended_row and self.extended_row in source:
            return False  # the sentence was still being spoken, so it had not been committed
        # A commit may remove a prefix, or replace the row's text with the sentence's.
        is_rewritten = source in self.after and source not in self.before
        return self.is_prefix_removed or is_rewritten or self._was_stale_copy(source)

    def track_row(self, row: str) -> None:
        if not self.reappeared_row:
            self.reappeared_row = row if row.startswith(self.before) else ""
        elif row != self.reappeared_row and row.startswith(self.reappeared_row):
            self.extended_row = self.extended_row or row

    def _was_stale_copy(self, source: str) -> bool:
        """Committed text may briefly be both in its own row and in the trailing row."""
        head, match, tail = self.before.rpartition(source) if source else ("", "", "")
        is_retained = any(text.startswith(head + tail) for text in (self.after, self.deduplicated))
        return bool(match) and source in head and is_retained


class TextOnlyGrows(TranslateRule):
    """Each live update is a complete snapshot. Its text only grows, except that a commit may remove
    a prefix.

    No field marks the trailing row, so the text of all rows is compared together. The oldest rows
    may be dropped. Every other removal requires its own sentence.
    """

    id = "live.text-only-grows"
    level = "must"
    optional = NO_LIVE_UPDATES
    _removals: tuple[_RemovedText, ...] = ()
    _commits: tuple[str | None, ...] = ()  # source texts not yet matched to a removal

    @on(LiveChange)
    def on_live(self, change: LiveChange) -> None:
        before, after = change.before, change.after
        if self._removals and after:
            for pending in self._removals:
                pending.track_row(extract_last_letters(after[-1]))
        last = len(before) - 1
        if last < 0:
            return
        is_extended = len(after) > last and after[last].startswith(before[last])
        has_grown = is_extended and (change.same_committed or before[:last] == after[:last])
        if has_grown or (removal := _find_removed_text(change)) is None:
            if after and after != before:
                self.record_pass()
            return
        for index, source in enumerate(self._commits):
            if removal.is_explained_by(source):
                self._commits = self._commits[:index] + self._commits[index + 1 :]
                return
        self._removals += (removal,)
        self._report_removals(overdue_only=True)

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if not self.stream.live_updates:
            return
        source = arrival.source_letters
        for index, removal in enumerate(self._removals):
            if removal.is_explained_by(source):
                self._removals = self._removals[:index] + self._removals[index + 1 :]
                return
        self._commits = (*self._commits, source)[-MAX_HISTORY:]

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        self._report_removals(overdue_only=not self.stream.is_closed_after_end)

    def _report_removals(self, overdue_only: bool) -> None:
        timeout_s = self.stream.thresholds.commit_s + self.stream.thresholds.sentence_s
        while self._removals:
            removal = self._removals[0]
            is_overdue = self.stream.now - removal.at > timeout_s
            if overdue_only and not is_overdue and len(self._removals) <= MAX_HISTORY:
                return
            self._removals = self._removals[1:]
            self.fail(
                "live text that is only appended to until a sentence commits it",
                removal.description,
                at=removal.at,
            )


def _find_removed_text(change: LiveChange) -> _RemovedText | None:
    rows = list(filter(None, map(extract_last_letters, change.before[-MAX_COMPARED_ROWS:])))
    after = "".join(map(extract_last_letters, change.after[-2 * MAX_COMPARED_ROWS :]))
    before = "".join(rows)
    if len(change.before) > MAX_COMPARED_ROWS:
        if before in after:
            return None
        start_count = len(rows)
    else:
        start_count = max(len(rows), 1) if change.kept == 0 else 1
    # The oldest rows may be dropped, so `after` may start at any of the first `start_count` rows.
    if any(after.startswith("".join(rows[start:])) for start in range(start_count)):
        return None
    # Two consecutive commits can leave a stale copy in both snapshots.
    deduplicated = _strip_stale_copy(after, change.after)
    if deduplicated.startswith((before, _strip_stale_copy(before, change.before))):
        return None
    is_prefix_removed = change.kept == 0 and not any(row in after for row in rows[:-1])
    description = (
        f"the rows changed from {format_last_rows(change.before)} to "
        f"{format_last_rows(change.after)}, and no sentence accounts for the removed text"
    )
    return _RemovedText(change.at, before, after, deduplicated, is_prefix_removed, description)


def _strip_stale_copy(text: str, rows: Sequence[str]) -> str:
    """Remove from `text`, the letters of `rows`, a committed row that the last row repeats."""
    committed, trailing = map(extract_last_letters, ["", "", *rows[-2:]][-2:])
    return text.removesuffix(trailing) + trailing.removeprefix(committed)


class Rate(TranslateRule):
    """During speech, live updates arrive about five times per second, or on each text change."""

    id = "live.rate"
    level = "should"
    optional = NO_LIVE_UPDATES

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        stream = self.stream
        if stream.is_closed_after_end and stream.live_updates and stream.speech.total_ms:
            self.record_pass()
            self.count("updates", stream.live_updates)
            self.count("speech_s", stream.speech.total_ms / 1000)
            self.count("open_s", closed.at - stream.opened_at)
            # Frequent unchanged updates identify a server that sends periodically, not on change.
            # Only a stream that includes silence can show this.
            if stream.live_repeats >= max(2, stream.live_updates / 10):
                self.count("periodic:updates", stream.live_updates)
                self.count("periodic:speech_s", stream.speech.total_ms / 1000)

    @classmethod
    def has_enough_evidence(cls, counts: Counts) -> bool:
        return counts.get("speech_s", 0) >= MIN_SPEECH_FOR_RATE_S

    @classmethod
    def find_aggregate_violation(cls, counts: Counts) -> AggregateViolation | None:
        if not cls.has_enough_evidence(counts):
            return None
        for prefix, min_hz in (("", MIN_ON_CHANGE_HZ), ("periodic:", MIN_PERIODIC_HZ)):
            updates, speech_s = (counts.get(prefix + key, 0) for key in ("updates", "speech_s"))
            if speech_s >= MIN_SPEECH_FOR_RATE_S and updates < min_hz * speech_s:
                return AggregateViolation(
                    f"at least {min_hz:g} live updates per second of speech",
                    f"{updates / speech_s:.1f} updates per second of speech",
                )
        if (rate_hz := counts["updates"] / counts["open_s"]) > MAX_HZ:
            return AggregateViolation(
                f"at most {MAX_HZ} live updates per second", f"{rate_hz:.1f} updates per second"
            )
        return None


class RowsAgree(TranslateRule):
    """The text of each committed live row also appears in a sentence's source_text."""

    id = "live.rows-agree"
    level = "should"
    optional = NO_ROWS_TO_COMPARE
    _sources: tuple[str, ...] = ()
    _unmatched: tuple[tuple[float, str], ...] = ()

    @on(LiveChange)
    def on_live(self, change: LiveChange) -> None:
        if not change.same_committed:
            old_rows, rows = set(change.before[:-1]), change.after[:-1][-MAX_HISTORY:]
            new_rows = [(change.at, row) for row in rows if row not in old_rows and row.strip()]
            self._unmatched = (*self._unmatched, *new_rows)[-MAX_HISTORY:]
            self._match_rows(is_final=False)

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        # A sentence may arrive before the first live update.
        if arrival.source_letters is not None:
            self._sources = (*self._sources, arrival.source_letters)[-MAX_HISTORY:]
            self._match_rows(is_final=False)

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        self._match_rows(is_final=self.stream.is_closed_after_end)

    def _match_rows(self, is_final: bool) -> None:
        if not (self._unmatched and self._sources):
            return
        sources, unmatched = "".join(self._sources), []
        timeout_s = self.stream.thresholds.commit_s + self.stream.thresholds.sentence_s
        for at, row in self._unmatched:
            text = extract_letters(row[-100:])  # a row may hold many sentences
            if text in sources or fuzz.partial_ratio(text, sources) >= MIN_SIMILARITY:
                self.record_pass()
            elif is_final or self.stream.now - at > timeout_s:
                self.fail(
                    f"a sentence whose source_text has the committed row {format_quoted(row)}",
                    "no sentence with that text was received",
                    at=at,
                )
            else:
                unmatched.append((at, row))
        self._unmatched = tuple(unmatched)


class CommittedTextNotPending(TranslateRule):
    """Committed text is no longer shown as pending (in the trailing row or the buffer)
    bounds.stale_s after its sentence.
    """

    id = "live.commit-leaves-flight"
    level = "should"
    optional = NO_RECOGNISED_TEXT
    _text = ""
    _check_at = float("inf")

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        stream = self.stream
        if not self._text and stream.live_updates and arrival.is_substantial:
            self._text = arrival.source_letters or ""
            self._check_at = arrival.at + stream.thresholds.stale_s
            stream.schedule_live_check(self._check_at)

    @on(LiveCheckDue, Closed)
    def on_live_check(self, _: object) -> None:
        if self.stream.now >= self._check_at:
            self._evaluate_rows()
        else:
            self.stream.schedule_live_check(self._check_at)

    def _evaluate_rows(self) -> None:
        stream, rows = self.stream, self.stream.rows[-3:]
        text, self._text, self._check_at = self._text, "", float("inf")
        spoken_text = "".join([utterance.letters for utterance in stream.speech.recent])
        # Text that was spoken twice may be shown twice.
        if stream.speech.is_known_speech and spoken_text.count(text) == 1:
            self.expect(
                extract_last_letters("".join(rows[-2:])).count(text) <= 1
                and text not in extract_last_letters(stream.buffer),
                lambda: (
                    "committed text in one row only and not in the buffer, "
                    f"{stream.thresholds.stale_s:g} s (bounds.stale_s) after its sentence"
                ),
                lambda: f"rows {format_last_rows(rows)} and buffer {format_quoted(stream.buffer)}",
            )


class ValidTimes(TranslateRule):
    """A live row's start and end are finite and not negative, and end is unset or >= start."""

    id = "live.valid-times"
    level = "should"
    optional = "requires live updates whose rows have start and end fields"

    @on(LiveDetails)
    def on_details(self, details: LiveDetails) -> None:
        # Row times may be on the client's clock, whose origin may be negative.
        if (error := details.time_error) is not None and self.stream.sent_from_ms >= 0:
            self.expect(not error, "finite row times with 0 <= start <= end", error)


class PlausibleSize(TranslateRule):
    """A live update has no more rows or text than the audio sent so far could produce."""

    id = "live.plausible-size"
    level = "should"
    optional = NO_LIVE_UPDATES

    @on(LiveDetails)
    def on_details(self, _: LiveDetails) -> None:
        stream = self.stream
        audio_s = (stream.sent_until_ms - stream.sent_from_ms) / 1000
        max_row_count = BASE_ROW_COUNT + int(MAX_ROWS_PER_S * audio_s)
        max_length = BASE_CHARACTER_COUNT + int(MAX_CHARACTERS_PER_S * audio_s)
        row_count, length = len(stream.rows), max(map(len, [*stream.rows[-3:], stream.buffer]))
        self.expect(
            row_count <= max_row_count and length <= max_length,
            lambda: (
                f"at most {max_row_count} rows, and {max_length} characters in a row or the "
                f"buffer, after {audio_s:.1f} s of audio"
            ),
            lambda: f"row count {row_count}; longest text {length} characters",
        )


@dataclass(slots=True)
class _Commit:
    """A sentence whose text may still be in the last row. All texts are letters only."""

    arrival: Arrival
    text: str
    check_at: float
    is_polling: bool = True
    later_sources: list[str] = field(default_factory=list)
    # What followed `text` in the last row after the timeout, with the time and the row's text.
    suffixes: dict[str, tuple[float, str]] = field(default_factory=dict)

    def find_partial_suffixes(self) -> list[str]:
        """Return the suffixes that end inside a later sentence, and so were uncommitted text."""
        later_text = "".join(self.later_sources)
        if self.text in later_text:
            return []
        boundaries = set(accumulate(map(len, self.later_sources)))
        return [
            suffix
            for suffix in self.suffixes
            if later_text.startswith(suffix) and len(suffix) not in boundaries
        ]


class CommitDrainsRow(TranslateRule):
    """Committed text is removed from the trailing live row within twice bounds.stale_s of its
    sentence.

    No field marks the trailing row, and the last row may be a committed one. The last row counts as
    trailing if it duplicates an earlier row's text, or grows word by word after that text.
    """

    id = "live.commit-drains-row"
    level = "must"
    optional = NO_RECOGNISED_TEXT
    _commits: tuple[_Commit, ...] = ()
    _recent_sources: tuple[str, ...] = ()

    @on(Arrival)
    def on_arrival(self, arrival: Arrival) -> None:
        if not (source := arrival.source_letters):
            return
        stream = self.stream
        commits = [commit for commit in self._commits if self._add_later_source(commit, source)]
        # The row of an earlier, identical sentence is not a duplicate.
        is_repeat = source in "".join(self._recent_sources)
        if arrival.is_substantial and not is_repeat and len(commits) < MAX_TRACKED_COMMITS:
            check_at = arrival.at + TIMEOUT_FACTOR * stream.thresholds.stale_s
            commits.append(_Commit(arrival, source, check_at))
            stream.schedule_live_check(check_at)
        self._commits = tuple(commits)
        self._recent_sources = (*self._recent_sources[1 - MAX_SAMPLES :], source)

    @on(LiveCheckDue)
    def on_live_check(self, _: LiveCheckDue) -> None:
        stream = self.stream
        for commit in self._commits:
            if commit.is_polling and stream.now >= commit.check_at:
                self._check_rows(commit)
            if commit.is_polling:
                stream.schedule_live_check(commit.check_at)
        self._commits = tuple(
            commit for commit in self._commits if commit.is_polling or commit.suffixes
        )

    @on(Closed)
    def on_closed(self, closed: Closed) -> None:
        # A server that sends updates only on change may have had nothing to send since a commit.
        is_check_due = any(closed.at >= commit.check_at for commit in self._commits)
        if self.stream.live_updates and is_check_due:
            self.record_pass()

    def _check_rows(self, commit: _Commit) -> None:
        stream = self.stream
        rows = [row for row in stream.rows[-3:] if row.strip()]
        _, is_shown, suffix = extract_last_letters(rows[-1] if rows else "").rpartition(commit.text)
        commit.check_at = stream.now + POLL_INTERVAL_S
        commit.is_polling = bool(is_shown) and stream.now - commit.arrival.at < (
            stream.thresholds.commit_s + TIMEOUT_FACTOR * stream.thresholds.stale_s
        )
        is_duplicate = is_shown and commit.text in extract_last_letters("".join(rows[:-1]))
        if is_duplicate and self._was_spoken_once(commit):
            self._report_violation(commit, stream.now, format_last_rows(rows))
            return
        self.record_pass()
        if is_shown and suffix and len(commit.suffixes) < MAX_SAMPLES:
            commit.suffixes.setdefault(suffix, (stream.now, format_last_rows(rows[-1:])))

    def _add_later_source(self, commit: _Commit, source: str) -> bool:
        """Record a later sentence's `source`, and return whether to keep tracking `commit`."""
        commit.later_sources.append(source)
        if commit.suffixes:
            partial_suffixes = commit.find_partial_suffixes()
            if len(partial_suffixes) >= MIN_PARTIAL_SUFFIXES:
                self._report_violation(commit, *commit.suffixes[partial_suffixes[-1]])
        is_undecided = commit.is_polling or bool(commit.suffixes)
        return is_undecided and len(commit.later_sources) < MAX_SAMPLES

    def _was_spoken_once(self, commit: _Commit) -> bool:
        speech, utterances = self.stream.speech, commit.arrival.spoken
        if not (speech.is_known_speech and utterances and utterances[0] in speech.recent):
            return False
        was_committed_again = commit.text in "".join(commit.later_sources)
        spoken_text = "".join(utterance.letters for utterance in speech.recent)
        return spoken_text.count(commit.text) == 1 and not was_committed_again

    def _report_violation(self, commit: _Commit, at: float, rows: str) -> None:
        commit.is_polling, commit.suffixes = False, {}
        timeout_s = TIMEOUT_FACTOR * self.stream.thresholds.stale_s
        source = format_quoted(commit.arrival.sentence.source or "", 60)
        self.fail(
            f"{source} to be removed from the trailing row within {timeout_s:g} s "
            "(twice bounds.stale_s) of its sentence",
            f"the rows were {rows} after {at - commit.arrival.at:.1f} s",
            at=at,
        )
