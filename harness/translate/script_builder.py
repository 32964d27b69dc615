"""Builds the script of a scenario's stream, or of the `stream` command."""

import struct
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from harness.audio import pcm
from harness.audio.text_metrics import get_base_language
from harness.core.events import Event, Received, ShutdownStarted
from harness.core.script import Annotate, HalfClose, RunCallback, Script, Send, Wait
from harness.protocol.base import ScenarioContext
from harness.protocol.steps import TERMINAL_STEPS
from harness.translate.alignment import SPEECH_END_PAUSE_MS
from harness.translate.chunker import BYTES_PER_MS, AudioChunker, make_clip_utterance
from harness.translate.messages import (
    AudioDefect,
    Config,
    Control,
    Live,
    NonSpeechAudio,
    Partial,
    Sentence,
    Utterance,
)
from harness.translate.options import Options, split_pair
from harness.translate.scenario_chunker import ScenarioChunker
from harness.translate.state import TranslateStreamState
from harness.translate.steps import (
    Background,
    ConfigStep,
    ControlStep,
    InterruptedSpeech,
    Recording,
    Step,
    TranslateSpec,
)
from hibiki_assets import fixtures

if TYPE_CHECKING:
    from harness.translate.translator_mock.controller import HedgeTestController

UNKNOWN_MODEL = "no-such-model"
_BLOCK_MS = 10_000  # long silence, tone and noise are generated in blocks, to bound memory
_BAD_AUDIO: dict[AudioDefect, bytes] = {
    "partial-sample": bytes(100 * BYTES_PER_MS + 3),
    "nan": struct.pack("<f", float("nan")) * (100 * BYTES_PER_MS // 4),
    "infinity": struct.pack("<f", float("inf")) * (100 * BYTES_PER_MS // 4),
    "empty": b"",
}
_BACKGROUNDS: dict[Background, Callable[[int], pcm.Samples]] = {
    "zeros": pcm.generate_silence,
    "negative-zeros": partial(pcm.generate_constant, -0.0),
    "denormals": pcm.generate_denormals,
    "noise": pcm.generate_faint_noise,
    "offset": partial(pcm.generate_constant, 0.001),
}
# The unique part comes last, so that ids collide in a server that truncates them.
_SESSION_ID_PREFIXES = {
    "unique": "",
    "long": "session-" * 128,
    "non-ascii": "会議-Größe-🎙-",
    "punctuation": "Room 7/A: 100% {live} 'x' \"y\" #",
}
_KEYWORD_STEPS = {
    "config": Step(config=ConfigStep()),
    "flush": Step(control=ControlStep(flush=True)),
    "end": Step(control=ControlStep(end=True)),
}


class ScenarioScript:
    def __init__(
        self,
        spec: TranslateSpec,
        context: ScenarioContext,
        stream: TranslateStreamState,
        hedge_controller: HedgeTestController | None = None,
    ) -> None:
        self._hedge_controller = hedge_controller
        self._context = context
        self._stream = stream
        self._steps = [_KEYWORD_STEPS.get(s, s) if isinstance(s, str) else s for s in spec.steps]
        steps = [step for step in self._steps if isinstance(step, Step)]
        first_config = next((step.config for step in steps if step.config), ConfigStep())
        self._config = _make_config(first_config, stream.options, context.key)
        self._spec = spec
        self._chunker = ScenarioChunker(
            spec.get_chunk_samples(), spec.pts_origin_ms, spec.pts, spec.speed
        )
        # Peer streams receive this as `PeerStreamStatus.about`, so traces store its keys.
        self.summary: dict[str, Any] = {
            "target": self._config.target,
            "session_id": self._config.session_id,
            "origin_ms": spec.pts_origin_ms if spec.pts in ("next", "last") else None,
            "clips": [clip for step in steps if isinstance(clip := step.speech_source, str)],
            "bad_audio": any(step.bad_audio not in (None, "empty") for step in steps),
            "fills_server": spec.copies == "limit",
        }

    def __iter__(self) -> Script:
        chunker = self._chunker
        for step in self._steps:
            if isinstance(step, Step):
                yield from self._expand_step(step)
                continue
            yield from chunker.drain()
            if step == "stop_server":
                assert self._context.stop_server is not None
                yield Annotate(chunker.due, ShutdownStarted())
                yield RunCallback(chunker.due, self._context.stop_server)
            else:
                yield TERMINAL_STEPS[step](chunker.due)
                return
        yield from finish_stream(chunker, self._stream)

    def _expand_step(self, step: Step) -> Script:
        chunker = self._chunker
        if isinstance(step.say, Recording):
            yield from self._send_recording(step.say)
        elif step.say is not None:
            yield from self._send_clip(step.say)
        elif step.race is not None:
            assert self._hedge_controller is not None
            yield from chunker.drain()
            send_clip = partial(self._send_hedge_test_clip, step.race.say)
            is_last = step is [s for s in self._steps if isinstance(s, Step) and s.race][-1]
            yield from self._hedge_controller.run_hedge_test(
                step.race, self._stream, chunker, self._context, send_clip, is_last
            )
        elif step.interrupt is not None:
            yield from self._send_interrupted_clip(step.interrupt)
        elif step.begin_saying is not None:
            samples = self._get_samples(step.begin_saying)
            half_ms = len(samples) // 2 // pcm.SAMPLES_PER_MS
            yield chunker.annotate_speech(
                Utterance(0, half_ms, clip=step.begin_saying, certain=False)
            )
            yield from chunker.send_audio(samples[: half_ms * pcm.SAMPLES_PER_MS].data.cast("B"))
        elif step.silence is not None:
            yield from self._send_generated_audio(_BACKGROUNDS[self._spec.background], step.silence)
        elif step.tone is not None:
            yield Annotate(chunker.due, NonSpeechAudio("tone"))
            yield from self._send_generated_audio(pcm.generate_tone, step.tone)
        elif step.noise is not None:
            yield Annotate(chunker.due, NonSpeechAudio("noise"))
            yield from self._send_generated_audio(pcm.generate_faint_noise, step.noise)
        elif step.stall is not None:
            chunker.delay_sends(step.stall)
        elif step.backlog is not None:
            chunker.delay_sends(0)  # no chunk is due before the previous step
            chunker.skip_time(-step.backlog)
        else:
            yield from chunker.drain()
            yield from self._expand_control_step(step)

    def _send_clip(self, clip: str, *, requires_sentence: bool = True) -> Script:
        yield self._annotate_clip(clip, requires_sentence=requires_sentence)
        yield from self._chunker.send_audio(self._get_samples(clip).data.cast("B"))

    def _send_interrupted_clip(self, speech: InterruptedSpeech) -> Script:
        chunker, samples = self._chunker, self._get_samples(speech.say)
        yield self._annotate_clip(speech.say, gap_ms=speech.gap)
        # The first part's last chunk needs no padding, which would alter the speech.
        yield from chunker.send_audio(samples[: len(samples) // 2].data.cast("B"))
        midpoint = len(samples) // 2 + chunker.get_padding_samples()
        yield from chunker.send_audio(samples[len(samples) // 2 : midpoint].data.cast("B"))
        yield from chunker.drain()
        chunker.skip_pts(speech.gap)
        chunker.skip_time(speech.idle)
        chunker.delay_sends(speech.stall)
        yield from chunker.send_audio(samples[midpoint:].data.cast("B"))

    def _annotate_clip(
        self, clip: str, *, requires_sentence: bool = True, gap_ms: int = 0
    ) -> Annotate:
        utterance = make_clip_utterance(fixtures.clips()[clip], self._config.target)
        return self._chunker.annotate_speech(
            msgspec.structs.replace(
                utterance,
                end_ms=utterance.end_ms + gap_ms,
                gap_ms=gap_ms,
                certain=requires_sentence,
                is_altered=self._spec.alters_speech,
            )
        )

    def _get_samples(self, clip: str) -> pcm.Samples:
        spec, samples = self._spec, fixtures.samples(clip)
        return (
            pcm.scale_samples(samples, spec.gain, spec.dc_offset) if spec.alters_speech else samples
        )

    def _send_recording(self, recording: Recording) -> Script:
        """Without its text, the file may not contain speech, so no sentence is required."""
        path, text = self._context.directory / recording.file, recording.text
        utterance = Utterance(0, pcm.read_duration_ms(path), text, certain=bool(text))
        yield self._chunker.annotate_speech(utterance)
        yield from _send_blocks(self._chunker, pcm.read_blocks(path))

    def _send_hedge_test_clip(self, clip: str, requires_sentence: bool) -> Script:
        yield from self._send_clip(clip, requires_sentence=requires_sentence)
        for step in (
            Step(silence=SPEECH_END_PAUSE_MS),
            _KEYWORD_STEPS["flush"],
            Step(wait="sentence"),
        ):
            yield from self._expand_step(step)

    def _expand_control_step(self, step: Step) -> Script:
        chunker, stream = self._chunker, self._stream
        if step.config is not None:
            if stream.config is None:
                yield Send(chunker.due, self._config)
            else:
                yield Send(
                    chunker.due, _make_config(step.config, stream.options, self._context.key)
                )
        elif step.control is not None:
            yield Send(chunker.due, Control(step.control.flush, step.control.end))
            # Audio after end is not paced, or a fast server would close before receiving it.
            chunker.paced = stream.end is None
        elif step.bad_audio is not None:
            yield chunker.send_defective_chunk(_BAD_AUDIO[step.bad_audio], step.bad_audio)
        elif step.pts is not None:
            chunker.set_timestamp_mode(step.pts)
        elif step.gap is not None:
            chunker.skip_pts(step.gap)
        elif step.idle is not None:
            chunker.skip_time(step.idle)
        elif step.wait is not None:
            yield _make_wait_step(step.wait, chunker.due, stream)

    def _send_generated_audio(self, generate: Callable[[int], pcm.Samples], ms: int) -> Script:
        blocks = (generate(min(_BLOCK_MS, ms - start)) for start in range(0, ms, _BLOCK_MS))
        return _send_blocks(self._chunker, blocks)


def _send_blocks(chunker: AudioChunker, blocks: Iterable[pcm.Samples]) -> Script:
    for block in blocks:
        if len(block):
            yield from chunker.send_audio(block.data.cast("B"))


def finish_stream(chunker: AudioChunker, stream: TranslateStreamState) -> Script:
    """Send end if not yet sent. The half-close comes last: a server must not wait for it."""
    yield from chunker.drain()
    if stream.end is None:
        yield Send(chunker.due, Control(end=True))
    yield _make_wait_step("close", chunker.due, stream)
    yield HalfClose(chunker.due)


def _has_all_sentences(stream: TranslateStreamState) -> bool:
    """An earlier word or fragment may never get a sentence, so it does not prolong the wait."""
    speech = stream.speech
    return not any(u.requires_sentence or u is speech.latest for u in speech.get_pending())


def _make_wait_step(condition: str, due: float, stream: TranslateStreamState) -> Wait:
    thresholds = stream.thresholds
    if condition == "sentence":
        return Wait(due, "a sentence", partial(_has_all_sentences, stream), thresholds.sentence_s)
    if condition == "neighbour":
        return Wait(
            due,
            "another stream to close",
            lambda: any(peer.phase == "left" for peer in stream.peers),
            thresholds.sentence_s + thresholds.close_s,
        )
    timeout = thresholds.refusal_s if condition == "refusal" else thresholds.close_s
    return Wait(due, "the call to close", lambda: False, timeout)


def _make_config(step: ConfigStep, options: Options, scenario_key: str) -> Config:
    pairs = dict(zip(("first", "second"), options.pairs, strict=False))
    # The bundled clips are English, so "last" skips the pairs with another source language.
    english_pairs = [p for p in options.pairs if get_base_language(split_pair(p)[0]) == "en"]
    pairs["last"] = (english_pairs or options.pairs)[-1]
    pair = pairs.get(step.pair, step.pair)
    session_ids = {form: f"{prefix}{uuid.uuid4()}" for form, prefix in _SESSION_ID_PREFIXES.items()}
    session_ids |= {"empty": "", "shared": scenario_key}
    models = {"none": "", "known": next(iter(options.whisper_models), ""), "unknown": UNKNOWN_MODEL}
    return Config(
        *split_pair(pair),
        session_id=session_ids[step.session_id],
        diarization=step.diarization,
        whisper_model=models[step.whisper_model],
        languages_served=pair in options.pairs,
        model_known=step.whisper_model != "unknown",
    )


def build_file_script(stream: TranslateStreamState, path: Path | None) -> Script:
    """The script of the `stream` command. Without `path`, it sends a tone."""
    chunker = AudioChunker()
    yield Send(0, Config(*split_pair(stream.options.pairs[0]), str(uuid.uuid4())))
    tone = (pcm.generate_silence(1000), pcm.generate_tone(3000), pcm.generate_silence(1000))
    yield from _send_blocks(chunker, pcm.read_blocks(path) if path else tone)
    yield from finish_stream(chunker, stream)


def format_caption(event: Event) -> tuple[str, bool] | None:
    """Return the text to display and whether it is final."""
    match event:
        case Received(message=Sentence() as sentence):
            span = f"{sentence.start_ms / 1000:6.2f}-{sentence.end_ms / 1000:.2f} s".ljust(17)
            lines = [sentence.source] if sentence.source else []
            lines.append(f"{sentence.translation}  ({sentence.status})".removesuffix("  ()"))
            return span + f"\n{' ' * len(span)}".join(lines), True
        case Received(message=Partial(text=text)):
            return text, False
        case Received(message=Live(repeat=False, rows=rows, buffer=buffer)):
            return " ".join((*rows[-1:], buffer)), False
    return None
