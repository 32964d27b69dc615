import numpy as np
import pytest
import soundfile

from harness.audio.pcm import read_blocks, read_duration_ms
from harness.support.errors import UsageError


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("plain.wav", "PCM_16", 16000, 1),
        ("phone.wav", "ULAW", 8000, 1),
        ("eight bit.wav", "PCM_U8", 22050, 1),
        ("stüdio.WAV", "PCM_24", 96000, 6),
        ("float.wav", "FLOAT", 44100, 2),
        ("lossless.flac", "PCM_16", 48000, 2),
        ("lossy.ogg", "VORBIS", 44100, 2),
        ("lossy.mp3", "MPEG_LAYER_III", 44100, 2),
    ],
)
def test_common_formats_decode_to_16_khz_mono(name, subtype, rate, channels, tmp_path):
    tone = 0.5 * np.sin(2 * np.pi * 500 * np.arange(3 * rate) / rate)
    soundfile.write(tmp_path / name, np.tile(tone[:, None], channels), rate, subtype)
    audio = np.concatenate(list(read_blocks(tmp_path / name)))
    assert audio.dtype == np.float32
    assert len(audio) / 16 == pytest.approx(read_duration_ms(tmp_path / name), abs=1)
    assert len(audio) == pytest.approx(48000, abs=1000)
    assert np.abs(np.fft.rfft(audio[16000:32000])).argmax() == 500
    assert audio[16000:32000].std() == pytest.approx(0.5 / np.sqrt(2), rel=0.05)


def test_invalid_audio_error_names_file(tmp_path):
    (tmp_path / "notes.wav").write_text("not audio at all")
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    for name, reason in {
        "notes.wav": "as audio",
        "empty.wav": "no audio",
        "gone": "No such",
    }.items():
        with pytest.raises(UsageError, match=f"{name}.*{reason}"):
            read_duration_ms(tmp_path / name)
