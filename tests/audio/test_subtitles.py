import pytest

from harness.audio.manifest import SpeechSpan
from harness.audio.segmentation import read_cues, trim_cues_to_speech
from harness.support.errors import UsageError

SRT = """1
00:00:01,000 --> 00:00:02,500
Good morning,
everyone.

2
00:01:03,000 --> 00:01:04,000
Tea & cake at 4.
"""
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE made by hand,
1 --> 2 is the order

greeting
00:01.000 --> 00:02.500 align:start position:10%
<v Ann><c.loud>Good</c> <00:01.500>morning,
everyone.</v>

NOTE the second part

offer
1:03.000 --> 1:04.000
Tea &amp; cake&nbsp;at 4.
"""
FIRST, SECOND = SRT.split("\n\n")
EQUIVALENT_FILES = {
    "plain": SRT,
    "windows": "\ufeff" + SRT.replace("\n", "\r\n"),
    "old mac": SRT.replace("\n", "\r"),
    "no last newline": SRT.strip(),
    "blank lines": "\n\n" + SRT.replace("\n\n", "\n \n\n\n") + "\n\n",
    "no blank lines": SRT.replace("\n\n", "\n"),
    "doubled line ends": SRT.replace("\n", "\r\r\n"),
    "trailing spaces": SRT.replace("\n", "  \n"),
    "dots": SRT.replace(",000", ".0").replace(",500", ".5"),
    "no numbers": SRT.replace("1\n", "").replace("2\n", ""),
    "unsorted": f"{SECOND}\n{FIRST}",
    "repeated": f"{SRT}\n\ufeff{SRT}",
    "tags": SRT.replace("Good", '{\\an8}<font color="#fff"><i>Good</i></font>'),
    "speakers": SRT.replace("Good", "- ANN: Good").replace("Tea", ">> (laughs) Tea"),
    "sounds": SRT
    + "\n3\n00:00:05,000 --> 00:00:09,000\n[music]\n"
    + "\n4\n00:00:10,000 --> 00:00:12,000\n♪ la la ♪\n- (door\nslams)\n"
    + "\n5\n00:00:13,000 --> 00:00:14,000\n\n6\n00:00:15,000 --> 00:00:16,000\n",
    "vtt": VTT,
    "vtt on windows": "\ufeff" + VTT.replace("\n", "\r\n"),
}


@pytest.fixture
def parse_cues(tmp_path):
    def parse_cues(content, name="talk.srt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_cues(tmp_path / name)

    return parse_cues


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_equivalent_files_parse_identically(parse_cues, variant):
    assert parse_cues(
        EQUIVALENT_FILES[variant], "talk.vtt" if "vtt" in variant else "talk.srt"
    ) == [
        SpeechSpan(1000, 2500, "Good morning, everyone."),
        SpeechSpan(63_000, 64_000, "Tea & cake at 4."),
    ]


def format_cues(*rows):
    return "".join(
        f"00:{start_s:06.3f} --> 00:{end_s:06.3f}\n{text}\n\n" for start_s, end_s, text in rows
    )


def test_overlaps_are_resolved(parse_cues):
    assert parse_cues(
        format_cues((1, 4, "one"), (3, 8, "two"), (5, 6, "three"), (9, 9, "never shown"))
    ) == [
        SpeechSpan(1000, 3000, "one"),
        SpeechSpan(3000, 8000, "two three"),
    ]


def test_rolling_captions_count_each_line_once(parse_cues):
    rolling = format_cues(
        (1, 3, " \none"), (3, 3.01, "one\n "), (3.01, 5, "one\ntwo"), (5, 7, "two\nsix")
    )
    assert [span.text for span in parse_cues(rolling, "talk.vtt")] == ["one", "two", "six"]


def test_speech_that_looks_like_markup_is_kept(parse_cues):
    texts = ["No.", "No.", "42", "NOTE this well", "Remember: 1 < 2", "おはよう"]
    rows = [(index, index + 1, text) for index, text in enumerate(texts)]
    assert [span.text for span in parse_cues(format_cues(*rows))] == texts


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (SRT.replace("00:01:03,000", "00:01:O3,000"), r"talk\.srt:7: invalid cue timing"),
        (SRT.replace("03,000 -->", "03,000 ->"), r"talk\.srt:7: invalid cue timing"),
        (SRT.replace("00:01:04", "00:00:04"), r"talk\.srt:7: the cue ends before it starts"),
        ("Just a transcript.", "contains no cues"),
        (SRT.encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=["letter", "arrow", "backwards", "no cues", "utf-16"],
)
def test_errors_name_file_and_line(parse_cues, content, message):
    with pytest.raises(UsageError, match=message):
        parse_cues(content)


def test_cues_are_trimmed_to_speech():
    speech_spans = [
        SpeechSpan(1200, 2000),
        SpeechSpan(2400, 3000),
        SpeechSpan(3950, 5000),
        SpeechSpan(20_000, 30_000),
    ]
    cues = [
        SpeechSpan(1000, 4000, "a"),
        SpeechSpan(4000, 21_000, "too long"),
        SpeechSpan(31_000, 32_000, "silent"),
    ]
    assert list(trim_cues_to_speech(cues, speech_spans)) == [
        SpeechSpan(1200, 3000, "a"),
        SpeechSpan(4000, 5000),
        SpeechSpan(20_000, 21_000),
    ]
