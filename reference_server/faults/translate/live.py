"""Faults in the live view."""

import math

from reference_server.faults.modifiers import Replacement, increment_counter
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import Call, on_live
from reference_server.messages import Message, pb

_GROWTH_RULE = "live.text-only-grows"


def _get_trailing_row(live: Message) -> Message:
    """Return the uncommitted last row, or None."""
    return live.lines[-1] if live.lines and not live.lines[-1].translation else None


def _count_update(call: Call) -> int:
    return increment_counter(call.data, "updates")


@fault("trailing-row-shows-last-word", _GROWTH_RULE, "pts-from-zero", defect="live-flicker")
@on_live
def truncate_trailing_row(call: Call, live: Message) -> None:
    """The trailing row contains only the newest word."""
    if row := _get_trailing_row(live):
        row.text = row.text.rpartition(" ")[2]


@fault("trailing-row-blinks", _GROWTH_RULE, "pts-from-zero", defect="live-flicker")
@on_live
def drop_trailing_row_periodically(call: Call, live: Message) -> None:
    """One update in four lacks the trailing row."""
    if _get_trailing_row(live) and _count_update(call) % 4 == 0:
        del live.lines[-1]


@fault("trailing-row-blinks-once", _GROWTH_RULE, "pts-from-zero", defect="live-flicker")
@on_live
def drop_trailing_row_once(call: Call, live: Message) -> None:
    """Once in each stream, an update lacks the trailing row."""
    if _get_trailing_row(live) and _count_update(call) == 4:
        del live.lines[-1]


@fault("trailing-row-holds-guess", _GROWTH_RULE, "pts-from-zero", defect="live-flicker")
@on_live
def append_hypothesis_to_row(call: Call, live: Message) -> None:
    """The trailing row ends with a hypothesis that the next word replaces."""
    if (row := _get_trailing_row(live)) and live.buffer_transcription:
        row.text += f" {live.buffer_transcription[::-1]}"


@fault("trailing-row-shrinks-after-commit", _GROWTH_RULE, "live-view", defect="live-flicker")
@on_live
def truncate_row_after_commit(call: Call, live: Message) -> None:
    """After the first commit, the trailing row contains only its last three words."""
    if len(live.lines) > 1 and (row := _get_trailing_row(live)):
        row.text = " ".join(row.text.split()[-3:])


@fault("recent-row-vanishes", _GROWTH_RULE, "flush-each-utterance", defect="live-flicker")
@on_live
def remove_second_row(call: Call, live: Message) -> None:
    """The second row is removed when a third begins, while the first remains."""
    if len(live.lines) > 2:
        del live.lines[1]


@fault("snapshots-are-deltas", _GROWTH_RULE, "live-view", defect="live-flicker")
@on_live
def send_changed_rows_only(call: Call, live: Message) -> None:
    """An update has only the rows that have changed since the last."""
    texts = [row.text for row in live.lines]
    for index in reversed(range(len(texts))):
        if texts[index] in call.data.get("sent", ()):
            del live.lines[index]
    call.data["sent"] = texts


@fault("live-updates-rare", "live.rate", "live-view")
@on_live
def send_update_every_4_s(call: Call, live: Message) -> Replacement:
    """A live update is sent every 4 s."""
    return None if _count_update(call) % 20 == 8 else []


@fault("live-updates-once-a-second", "live.rate", "live-view")
@on_live
def send_update_every_second(call: Call, live: Message) -> Replacement:
    """Live updates are sent at 1 Hz instead of 5 Hz."""
    return None if _count_update(call) % 5 == 0 else []


@fault("live-updates-flood", "live.rate", "live-view")
@on_live
def duplicate_live_updates(call: Call, live: Message) -> Replacement:
    """Every live update is sent eight times."""
    return [pb.TranslateStreamResponse(live=live)] * 8


@fault("row-without-sentence", "live.rows-agree", "live-view")
@on_live
def insert_unmatched_row(call: Call, live: Message) -> None:
    """The live view begins with a committed row that matches no sentence."""
    if live.lines:
        live.lines.insert(0, pb.TranscriptLine(text="Subtitles by volunteers.", translation="字幕"))


@fault(
    "commit-stays-in-row",
    "live.commit-drains-row live.commit-leaves-flight",
    "live-speech-after-commit",
    defect="committed-still-pending",
)
@on_live
def retain_committed_text_in_row(call: Call, live: Message) -> None:
    """A commit adds a row, but its text also remains in the trailing row."""
    texts = [row.text for row in live.lines]
    if _get_trailing_row(live):
        del live.lines[-1]
    if texts:
        live.lines.add(text=" ".join(texts))


@fault(
    "commit-stays-in-buffer",
    "live.commit-leaves-flight",
    "live-view",
    defect="committed-still-pending",
)
@on_live
def retain_committed_text_in_buffer(call: Call, live: Message) -> None:
    """buffer_transcription begins with the last committed row's text."""
    if committed := [row.text for row in live.lines if row.translation]:
        live.buffer_transcription = f"{committed[-1]} {live.buffer_transcription}"


@fault(
    "commit-drains-row-late",
    "live.commit-drains-row",
    "live-speech-after-commit",
    defect="committed-still-pending",
)
@on_live
def delay_row_drain(call: Call, live: Message) -> None:
    """Committed text stays at the front of the trailing row for 7 s, and then gets its own row."""
    committed_rows = [row for row in live.lines if row.translation]
    commit_times = [call.data.setdefault(str(row.start), call.age_s) for row in committed_rows]
    drained_count = sum(call.age_s - committed_at >= 7 for committed_at in commit_times)
    if text := " ".join(row.text for row in live.lines[drained_count:]):
        del live.lines[drained_count:]
        live.lines.add(text=text)


@fault("row-times-are-nan", "live.valid-times", "pts-from-zero", defect="inverted-times")
@on_live
def set_row_times_to_nan(call: Call, live: Message) -> None:
    """The start and end of each committed row are NaN."""
    for row in live.lines:
        if row.translation:
            row.start = row.end = math.nan


@fault("rows-invented", "live.plausible-size", "pts-from-zero", defect="invented-phrases")
@on_live
def insert_spurious_rows(call: Call, live: Message) -> None:
    """Every live update begins with 2,000 rows that match no speech."""
    for index in range(2000):
        live.lines.insert(index, pb.TranscriptLine(text=f"Row {index}."))


@fault("row-translation-has-tags", "speech.clean-text", "pts-from-zero", defect="broken-text")
@on_live
def insert_reasoning_tags(call: Call, live: Message) -> None:
    """The translation of each committed row begins with a model's reasoning tags."""
    for row in live.lines:
        if row.translation:
            row.translation = f"<think></think>{row.translation}"
