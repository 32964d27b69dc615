"""Finds audio files and their subtitles, or the bundled clips, and loads them as a dataset."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from harness.audio import segmentation
from harness.audio.cache import AudioDataset, CacheEntry
from harness.audio.manifest import FORMAT, DatasetManifest, Recording, SpeechSpan, compute_digest
from harness.audio.pcm import MAX_HOURS, read_duration_ms
from harness.audio.segmentation import find_speech, read_cues, trim_cues_to_speech
from harness.audio.text_metrics import get_base_language
from harness.support.errors import UsageError
from harness.support.redaction import escape_control_characters
from hibiki_assets import FIXTURES
from hibiki_assets.fixtures import clips

# m4a, aac and wma cannot be decoded. They match so that they cause an error and are not skipped.
_FILE_NAME = re.compile(r"[^.].*\.(wav|flac|og[ga]|opus|mp3|aif[fc]?|au|caf|w64|rf64|m4a|aac|wma)")

RecordingsByPath = dict[Path, Recording]


def find_audio_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            if path.exists() and not path.is_file():
                raise UsageError(f"{path} is not a regular file. Save the audio to a file.")
            yield path
        elif audio_paths := sorted(_walk_audio_files(path)):
            yield from audio_paths
        else:
            raise UsageError(f"{path} contains no audio files. Use WAV, FLAC, Ogg or MP3.")


def _walk_audio_files(directory: Path) -> Iterator[Path]:
    def raise_usage_error(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for parent, directories, names in os.walk(directory, onerror=raise_usage_error):
        directories[:] = [name for name in directories if not name.startswith(".")]
        yield from (Path(parent, name) for name in names if _FILE_NAME.fullmatch(name.lower()))


class SubtitleFinder:
    """For talk.mp3: talk.srt, talk.mp3.srt, talk.en.srt or talk.eng.srt, or the same with .vtt."""

    def __init__(self, language: str) -> None:
        base = re.escape(get_base_language(language))
        self._language_tag = re.compile(rf"\.{base}[a-z]*([-_]\w+)?$")
        self._index_by_directory: dict[Path, dict[str, list[Path]]] = {}

    def find_subtitles(self, audio_path: Path) -> Path | None:
        if audio_path.parent not in self._index_by_directory:
            self._index_by_directory[audio_path.parent] = self._index_directory(audio_path.parent)
        index = self._index_by_directory[audio_path.parent]
        matches = [*index[audio_path.name.lower()], *index[audio_path.stem.lower()]]
        return matches[0] if matches else None

    def _index_directory(self, directory: Path) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in sorted(directory.glob("*"), key=lambda path: (len(path.name), path.name)):
            if path.suffix.lower() in segmentation.SUFFIXES:
                for stem in {path.stem.lower(), self._language_tag.sub("", path.stem.lower())}:
                    index[stem].append(path)
        return index


def prepare_dataset(paths: Sequence[Path] = (), language: str = "en") -> AudioDataset:
    """With no `paths`, loads the bundled clips. `language` selects subtitles, as in talk.en.srt."""
    recordings = _hash_recordings(find_audio_files(paths)) if paths else _load_bundled_recordings()
    cues = _read_subtitles(recordings, language) if paths else {}
    manifest = DatasetManifest(format=FORMAT, recordings=list(recordings.values()))
    entry = CacheEntry(manifest)
    entry.fill(list(recordings))
    if paths:
        _locate_speech(recordings, cues, entry)
    if not any(recording.spans for recording in manifest.recordings):
        raise UsageError(
            f"Found no speech in {', '.join(map(str, paths))}. Latency is measured from speech, "
            "so --audio must contain some."
        )
    return AudioDataset(manifest, entry)


def attach_dataset(manifest: DatasetManifest, paths: Sequence[Path] = ()) -> AudioDataset:
    """Without paths, the audio must be the bundled clips or in this host's cache."""
    if manifest.format != FORMAT:
        raise UsageError(
            f"The master's audio format is {manifest.format}, and this worker's is {FORMAT}. "
            "Install the same version on both."
        )
    entry = CacheEntry(manifest)
    if paths or not entry.open():
        local_recordings = (
            _load_bundled_recordings()
            if manifest.synthetic and not paths
            else _hash_recordings(find_audio_files(paths))
        )
        entry.fill(_match_local_files(manifest, local_recordings))
    return AudioDataset(manifest, entry)


def _hash_recordings(paths: Iterable[Path]) -> RecordingsByPath:
    """Sorted and deduplicated by SHA-256, so that the dataset does not depend on file names."""
    durations = {path: read_duration_ms(path) for path in paths}
    by_hash: dict[str, Path] = {}
    total_ms = 0
    for path, ms in durations.items():
        with path.open("rb") as file:
            sha256 = hashlib.file_digest(file, "sha256").hexdigest()
        total_ms += ms * (by_hash.setdefault(sha256, path) is path)
        if total_ms > MAX_HOURS * 3_600_000:
            raise UsageError(f"The total audio duration exceeds the limit of {MAX_HOURS} hours.")
    return {
        path: Recording(
            name=escape_control_characters(path.name), sha256=sha256, duration_ms=durations[path]
        )
        for sha256, path in sorted(by_hash.items())
    }


def _load_bundled_recordings() -> RecordingsByPath:
    # The race-* clips select delays and failures in the translator mock.
    recordings = _hash_recordings(
        FIXTURES / f"{name}.flac" for name in clips() if not name.startswith("race-")
    )
    for path, recording in recordings.items():
        clip = clips()[path.stem]
        recording.located_by, recording.cues_sha256 = "manifest", compute_digest(clip.words)
        recording.spans = [SpeechSpan(0, recording.duration_ms, clip.text, clip.name)]
    return recordings


def _read_subtitles(recordings: RecordingsByPath, language: str) -> dict[Path, list[SpeechSpan]]:
    finder, cues = SubtitleFinder(language), {}
    for path, recording in recordings.items():
        if subtitles := finder.find_subtitles(path):
            cues[path] = read_cues(subtitles)
            recording.located_by, recording.cues_sha256 = "subtitles", compute_digest(cues[path])
    return cues


def _locate_speech(
    recordings: RecordingsByPath, cues: dict[Path, list[SpeechSpan]], entry: CacheEntry
) -> None:
    end_ms = 0
    for path, recording in recordings.items():
        start_ms = end_ms + recording.pause_before_ms
        end_ms = start_ms + recording.duration_ms
        spans = find_speech(entry.iter_blocks(start_ms, end_ms))
        recording.spans = list(trim_cues_to_speech(cues[path], spans)) if path in cues else spans
        if spans and cues.get(path) and not recording.spans:
            raise UsageError(
                f"No cue of the subtitles beside {path} overlaps its speech. Correct their "
                "timings, or remove them to have speech located by VAD."
            )


def _match_local_files(manifest: DatasetManifest, local_recordings: RecordingsByPath) -> list[Path]:
    by_content = {(r.sha256, r.duration_ms): path for path, r in local_recordings.items()}
    missing = [r for r in manifest.recordings if (r.sha256, r.duration_ms) not in by_content]
    if not missing:
        return [by_content[r.sha256, r.duration_ms] for r in manifest.recordings]
    if manifest.synthetic:
        raise UsageError(
            "This worker's audio is not the master's bundled clips. "
            "Omit --audio, and install the same version on both."
        )
    names = ", ".join(f"{r.name} (SHA-256 {r.sha256[:12]})" for r in missing[:3])
    remainder = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
    raise UsageError(
        f"This worker has no identical copy of the master's {names}{remainder}. "
        "Copy the audio to this host, and pass it with --audio."
    )
