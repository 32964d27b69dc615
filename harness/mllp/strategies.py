"""The MLLP streams that `explore` generates: Transcribe calls, each under ten seconds long."""

from pathlib import Path

from hypothesis import strategies as st

from harness.mllp.messages import DEFAULT_PACKET_BYTES
from harness.mllp.steps import DelayedToken, MllpSpec, Step, StepKeyword
from harness.protocol.generation import MAX_DURATION_S, StreamSpace
from hibiki_assets.fixtures import clips

_SENTENCES = [name for name in clips() if name.startswith(("short-", "medium-"))]

# A list's last size is large enough to keep the packet rate under MAX_PACKETS_PER_S.
_sizes = (
    st.just(DEFAULT_PACKET_BYTES)
    | st.integers(200, 64_001)
    | st.tuples(st.integers(1, 5), st.integers(1, 999), st.integers(1000, 9000))
)
_token_text = st.text("aZé字 .,\"'&%\\/-_😀", max_size=12)
_final_steps: list[tuple[StepKeyword, ...]] = [*[()] * 7, ("half_close",), ("cancel",), ("drop",)]


@st.composite
def _generate_steps(draw: st.DrawFn) -> tuple[StepKeyword | Step, ...]:
    steps: list[StepKeyword | Step] = ["system"]

    def add_tokens(max_delay_ms: int = 0) -> None:
        for text in draw(st.lists(_token_text, max_size=2)):
            after_ms = draw(st.integers(0, max_delay_ms))
            steps.append(Step(token=DelayedToken(f"<{len(steps)}|{text}>", after_ms)))

    count = draw(st.sampled_from([0, 1, 1, 2, 2, 2]))
    for clip in draw(st.permutations(_SENTENCES))[:count]:
        add_tokens(clips()[clip].duration_ms)
        steps += draw(st.lists(st.builds(Step, idle=st.integers(50, 700)), max_size=1))
        steps += [Step(say=clip), Step(silence=draw(st.integers(100, 1000)))]
    add_tokens()
    return (*steps, *draw(st.sampled_from(_final_steps)))


def _get_duration_s(stream: MllpSpec) -> float:
    steps = [step for step in stream.steps if isinstance(step, Step)]
    return sum(step.get_duration_ms(Path()) for step in steps) / 1000


_streams = st.builds(
    MllpSpec,
    steps=st.sampled_from([*[_generate_steps()] * 15, st.just(("unknown_system",))]).flatmap(
        lambda s: s
    ),
    packet_bytes=_sizes,
    paced=st.sampled_from([True, True, True, False]),
)
STREAM_SPACE = StreamSpace(
    streams=_streams.filter(lambda stream: _get_duration_s(stream) <= MAX_DURATION_S),
    stream_type=MllpSpec,
    compute_duration_s=_get_duration_s,
    essential=("transcribe.speech-gets-text", "tokens.returned-unmodified"),
)
