import os
import shutil
import subprocess
import sys
import tracemalloc

import msgspec
import numpy as np
import pytest
import soundfile
import soxr

from harness.audio import cache
from harness.audio.dataset import attach_dataset, prepare_dataset
from harness.audio.manifest import MAX_SPAN_MS, DatasetManifest
from harness.audio.pcm import generate_silence, generate_tone
from harness.audio.segmentation import find_speech
from harness.support.errors import UsageError
from hibiki_assets.fixtures import clips, samples

CLIP_NAMES = ("short-1", "medium-2", "short-4")


@pytest.fixture(autouse=True)
def isolated_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def generate_speech(names=CLIP_NAMES, pause_ms=1000):
    """Returns the samples, and the start and end of each clip in milliseconds."""
    parts, expected_ranges, position_ms = [generate_silence(pause_ms)], [], pause_ms
    for name in names:
        parts += [samples(name), generate_silence(pause_ms)]
        expected_ranges.append((position_ms, position_ms + clips()[name].duration_ms))
        position_ms = expected_ranges[-1][1] + pause_ms
    return np.concatenate(parts), expected_ranges


def write_audio(path, audio=None, rate=16_000, channels=1, **options):
    audio = soxr.resample(generate_speech()[0] if audio is None else audio, 16_000, rate)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.tile(audio[:, None], channels), rate, **options)
    return path


def assert_near(spans, expected_ranges, ms):
    actual_ranges = [(span.start_ms, span.end_ms) for span in spans]
    assert len(actual_ranges) == len(expected_ranges), actual_ranges
    assert np.abs(np.subtract(actual_ranges, expected_ranges)).max() <= ms, (
        actual_ranges,
        expected_ranges,
    )


def iter_segments(dataset, seed, ms, sample_format="float32"):
    for segment in dataset.iter_segments(seed, sample_format):
        yield segment
        if (ms := ms - segment.ms) <= 0:
            return


def read_segments(dataset, *arguments):
    return [(bytes(segment.pcm), segment.speech) for segment in iter_segments(dataset, *arguments)]


def test_bundled_segments_are_clips_separated_by_silence():
    dataset = prepare_dataset()
    segments = list(iter_segments(dataset, 7, 2 * dataset.manifest.duration_ms))
    for segment in segments:
        assert len(segment.pcm) == segment.ms * 64 > 0
        audio = np.frombuffer(segment.pcm, np.float32)
        if segment.speech:
            assert np.array_equal(audio, samples(segment.speech.clip.name)[: len(audio)])
            assert (segment.ms, segment.speech.text) == (
                segment.speech.clip.duration_ms,
                segment.speech.clip.text,
            )
        else:
            assert not audio.any()
    assert all(700 <= segment.ms <= 1300 for segment in segments[1:-1] if not segment.speech)
    clip_names = {segment.speech.clip_name for segment in segments if segment.speech}
    assert clip_names == {name for name in clips() if not name.startswith("race-")}
    assert dataset.info.synthetic
    assert "synthetic" in str(dataset.info)


def test_a_stream_starts_in_a_pause():
    dataset = prepare_dataset()
    assert not any(next(dataset.iter_segments(seed)).speech for seed in range(100))


def test_start_position_is_deterministic_and_varies_by_seed():
    dataset = prepare_dataset()
    assert read_segments(dataset, "1/5", 9000) == read_segments(dataset, "1/5", 9000)
    starts = [list(iter_segments(dataset, f"1/{n}", 2000))[:2] for n in range(300)]
    assert len({speech.speech.clip_name for _, speech in starts}) > 28
    assert len({pause.ms % 100 for pause, _ in starts}) > 80


def test_segment_iterator_uses_little_memory():
    dataset = prepare_dataset()
    tracemalloc.start()
    streams = [dataset.iter_segments(seed) for seed in range(200)]
    for stream in streams:
        next(stream)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes / len(streams) < 1500


def test_segments_stay_in_order_across_wraparound(tmp_path):
    dataset = prepare_dataset([write_audio(tmp_path / "talk.wav")])
    all_pcm = bytes(dataset.get_pcm())
    for seed in range(12):
        stream = b"".join(segment.pcm for segment in iter_segments(dataset, seed, 25_000))
        assert stream in all_pcm * 5


def test_int16_is_the_same_audio():
    dataset = prepare_dataset()
    floats, integers = (
        np.frombuffer(
            b"".join(segment.pcm for segment in iter_segments(dataset, 3, 5000, sample_format)),
            sample_format,
        )
        for sample_format in ("float32", "int16")
    )
    assert np.abs(integers / 32768 - floats).max() < 1e-4


def test_reuse_is_sent_over_distinct_audio():
    info = prepare_dataset().info
    assert info.compute_reuse(info.seconds * 40) == pytest.approx(40)
    assert (info.compute_reuse(5), info.compute_reuse(0)) == (1, 0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", {"rate": 8000, "subtype": "ULAW"}),
        ("réunion du lundi.WAV", {"rate": 44_100, "channels": 2, "subtype": "PCM_24"}),
        ("a.flac", {"rate": 48_000, "channels": 6}),
        ("a.ogg", {"rate": 22_050}),
        ("a.mp3", {"rate": 44_100, "channels": 2}),
    ],
)
def test_speech_is_located_in_any_format(tmp_path, name, options):
    write_audio(tmp_path / "in" / "deeper" / name, **options)
    (tmp_path / "in" / "notes.txt").write_text("not audio")
    (tmp_path / "in" / "._a.wav").write_text("left by macOS")
    dataset = prepare_dataset([tmp_path / "in"])
    assert_near(dataset.manifest.recordings[0].spans, generate_speech()[1], 150)
    assert (dataset.info.synthetic, dataset.info.located_by) == (False, ["vad"])


@pytest.mark.parametrize(("gain", "noise"), [(1, 0), (0.05, 0), (1, 0.005)])
def test_vad_adapts_to_level_and_noise(gain, noise):
    audio, expected_ranges = generate_speech([f"short-{n}" for n in range(1, 17)])
    audio = audio * gain + np.random.default_rng(1).normal(0, noise, len(audio))
    assert_near(find_speech([audio.astype(np.float32)]), expected_ranges, 200)


@pytest.mark.parametrize(
    "audio",
    [
        generate_silence(5000),
        generate_silence(5),
        generate_tone(5000),
        np.concatenate([generate_silence(1000), generate_tone(500)] * 4),
        np.concatenate([generate_silence(2000), np.random.default_rng(0).normal(0, 0.1, 160_000)]),
    ],
    ids=["silence", "5 ms", "tone", "beeps", "noise"],
)
def test_audio_without_speech_is_rejected(tmp_path, audio):
    with pytest.raises(UsageError, match=r"no speech in .*a\.wav"):
        prepare_dataset([write_audio(tmp_path / "a.wav", audio.astype(np.float32))])


def test_continuous_speech_is_split_to_allow_different_starts(tmp_path):
    audio, _ = generate_speech([f"medium-{n % 8 + 1}" for n in range(30)], pause_ms=0)
    dataset = prepare_dataset([write_audio(tmp_path / "a.wav", audio)])
    streams = [list(iter_segments(dataset, seed, 5000)) for seed in range(30)]
    assert max(segment.ms for stream in streams for segment in stream) <= MAX_SPAN_MS
    speech = [[segment.speech for segment in stream if segment.speech] for stream in streams]
    assert len({spans[0] for spans in speech}) >= 3
    assert any(span.continues for spans in speech for span in spans)


@pytest.mark.parametrize("tag", ["en-US", "eng"])
def test_subtitles_supply_text_and_are_trimmed_to_speech(tmp_path, tag):
    path = write_audio(tmp_path / "talk.wav")
    vad_digest = prepare_dataset([path]).info.digest
    _, expected_ranges = generate_speech()
    cues = [
        f"00:{(a - 200) / 1000:06.3f} --> 00:{(b + 700) / 1000:06.3f}" for a, b in expected_ranges
    ]
    cues.append("01:00.000 --> 01:02.000")
    text = "".join(f"{cue}\nwords {n}\n\n" for n, cue in enumerate(cues))
    (tmp_path / "talk.de.vtt").write_text("WEBVTT\n\n" + text.replace("words", "Worte"))
    (tmp_path / f"Talk.{tag}.vtt").write_text("WEBVTT\n\n" + text)
    dataset = prepare_dataset([path], "en")
    spans = dataset.manifest.recordings[0].spans
    assert_near(spans, expected_ranges, 150)
    assert [span.text for span in spans] == ["words 0", "words 1", "words 2"]
    assert dataset.info.located_by == ["subtitles"]
    assert dataset.info.digest != vad_digest == prepare_dataset([path], "fr").info.digest


def test_subtitles_of_other_audio_are_rejected(tmp_path):
    (tmp_path / "a.srt").write_text("1\n01:00:00,000 --> 01:00:02,000\nHello\n")
    with pytest.raises(UsageError, match="No cue of the subtitles"):
        prepare_dataset([write_audio(tmp_path / "a.wav")])


def test_dataset_is_independent_of_names_order_and_duplicates(tmp_path):
    a, b = (
        write_audio(tmp_path / "a.wav"),
        write_audio(tmp_path / "b.wav", generate_speech(["long-1"])[0]),
    )
    (tmp_path / "other").mkdir()
    for source, name in ((a, "z.wav"), (b, "y.wav"), (b, "y copy.wav")):
        shutil.copy(source, tmp_path / "other" / name)
    first, second = prepare_dataset([a, b]), prepare_dataset([tmp_path / "other"])
    assert first.info == second.info
    assert read_segments(first, 1, 30_000) == read_segments(second, 1, 30_000)
    assert len(list(cache.get_cache_directory().iterdir())) == 1


def test_a_worker_on_another_host_checks_its_copy(tmp_path, monkeypatch):
    master, bundled = (
        prepare_dataset([write_audio(tmp_path / "talk.flac", rate=44_100)]),
        prepare_dataset(),
    )
    encoded_manifest = msgspec.json.encode(master.manifest)
    assert str(tmp_path).encode() not in encoded_manifest
    manifest = msgspec.json.decode(encoded_manifest, type=DatasetManifest)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other cache"))
    other = write_audio(tmp_path / "there" / "talk.flac", generate_speech()[0] * 0.9, rate=44_100)
    for paths in ([], [other]):
        with pytest.raises(UsageError, match=r"no identical copy of the master's talk\.flac"):
            attach_dataset(manifest, paths)
    copy = shutil.copy(tmp_path / "talk.flac", tmp_path / "renamed.flac")
    assert read_segments(attach_dataset(manifest, [copy]), 4, 9000) == read_segments(
        master, 4, 9000
    )
    assert read_segments(attach_dataset(bundled.manifest), 4, 9000) == read_segments(
        bundled, 4, 9000
    )
    with pytest.raises(UsageError, match="not the master's bundled clips"):
        attach_dataset(bundled.manifest, [copy])
    with pytest.raises(UsageError, match="same version"):
        attach_dataset(msgspec.structs.replace(manifest, format=0))


def test_audio_is_decoded_once(tmp_path, monkeypatch):
    path = write_audio(tmp_path / "a.wav")
    first = prepare_dataset([path])
    monkeypatch.setattr(cache, "read_blocks", None)
    assert prepare_dataset([path]).manifest == first.manifest
    path.unlink()
    assert attach_dataset(first.manifest).get_pcm() == first.get_pcm()


def test_truncated_cache_file_is_rebuilt():
    all_pcm = bytes(prepare_dataset().get_pcm())
    (entry,) = cache.get_cache_directory().iterdir()
    os.truncate(entry, 1000)
    assert bytes(prepare_dataset().get_pcm()) == all_pcm


def test_failed_decoding_leaves_no_cache_file(tmp_path):
    path = write_audio(tmp_path / "a.flac")
    path.write_bytes(path.read_bytes()[:30_000])
    with pytest.raises(UsageError, match=r"a\.flac"):
        prepare_dataset([path])
    assert not list(cache.get_cache_directory().iterdir())


def test_cache_evicts_least_recently_used_entry(tmp_path, monkeypatch):
    entries, datasets = [], []
    for age in (3, 2, 1):
        datasets.append(
            prepare_dataset([write_audio(tmp_path / "a.wav", generate_speech()[0] / age)])
        )
        (entry,) = set(cache.get_cache_directory().iterdir()) - set(entries)
        os.utime(entry, (0, 1000 - age))
        entries.append(entry)
    abandoned = cache.get_cache_directory() / "killed.part"
    abandoned.touch()
    os.utime(abandoned, (0, 2000))
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", int(2.5 * entries[0].stat().st_size))
    prepare_dataset([write_audio(tmp_path / "a.wav", generate_speech()[0] / 4)])
    assert [path.exists() for path in (*entries, abandoned)] == [False, False, True, False]
    assert np.frombuffer(datasets[0].get_pcm(), np.float32).any()


def test_processes_can_fill_cache_concurrently():
    program = (
        "from harness.audio.dataset import prepare_dataset; import zlib; "
        "print(zlib.crc32(prepare_dataset().get_pcm()))"
    )
    command = [sys.executable, "-c", program]
    children = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({int(child.communicate(timeout=120)[0]) for child in children}) == 1
    assert len(list(cache.get_cache_directory().iterdir())) == 1


def test_errors_name_their_cause(tmp_path, monkeypatch):
    with pytest.raises(UsageError, match="contains no audio files"):
        prepare_dataset([tmp_path])
    with pytest.raises(UsageError, match="No such file"):
        prepare_dataset([tmp_path / "absent.wav"])
    (tmp_path / "call.m4a").write_bytes(b"\0\0\0\x20ftypM4A " + bytes(100))
    with pytest.raises(UsageError, match=r"call\.m4a as audio.*Use WAV"):
        prepare_dataset([tmp_path])
    for name, hours in (("a.wav", 13), ("b.wav", 12)):
        soundfile.write(tmp_path / name, np.zeros(hours * 3600), 1)
    with pytest.raises(UsageError, match="limit of 24 hours"):
        prepare_dataset([tmp_path / "a.wav", tmp_path / "b.wav"])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a.wav"))
    with pytest.raises(UsageError, match="Set XDG_CACHE_HOME"):
        prepare_dataset()
