from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.script import expand_script, expand_step
from harness.mllp.codec import PROTO_FILE, MessageFactory, MllpCodec, MllpFieldMapping
from harness.mllp.messages import BYTES_PER_MS, Token
from harness.mllp.script_builder import Packetiser
from harness.protocol.grpc import load_bundled_schema
from harness.support.redaction import SecretRedactor


@given(
    sizes=st.lists(st.integers(32, 9000), min_size=1, max_size=3),
    delays_ms=st.lists(st.integers(1, 500), max_size=3, unique=True),
)
def test_all_audio_is_sent_in_real_time_with_each_token_at_its_offset(sizes, delays_ms):
    packetiser, pcm = Packetiser(sizes), Random(0).randbytes(500 * BYTES_PER_MS)
    for delay_ms in delays_ms:
        assert list(packetiser.send_token(str(delay_ms), delay_ms)) == []
    sent, token_offsets = b"", {}
    for send in expand_script(packetiser.send_audio(memoryview(pcm))):
        if isinstance(send.message, Token):
            token_offsets[send.message.text] = len(sent)
        else:
            assert 0 < len(send.attachment) <= max(sizes)
            sent += send.attachment
        assert send.due == pytest.approx(len(sent) / BYTES_PER_MS / 1000)
    assert sent == pcm
    assert token_offsets == {str(delay_ms): delay_ms * BYTES_PER_MS for delay_ms in delays_ms}


def test_a_token_that_is_due_during_a_wait_does_not_drop_audio():
    packetiser, speech = Packetiser(), bytes(range(1, 251)) * 64

    def build_script():
        yield from packetiser.send_token("<x>", after_ms=150)
        yield from packetiser.send_silence_until(SimpleNamespace(error=None), lambda: False, 0.4)
        yield from packetiser.send_audio(memoryview(speech))

    sends = list(expand_script(build_script()))
    token_index = [send.message for send in sends].index(Token("<x>"))
    assert sum(len(send.attachment) for send in sends[:token_index]) == 150 * BYTES_PER_MS
    assert b"".join(send.attachment for send in sends[token_index + 1 :]).lstrip(b"\0") == speech


def test_a_periodic_send_is_encoded_like_its_packets():
    message_factory = MessageFactory(MllpFieldMapping(load_bundled_schema(PROTO_FILE)))
    codec = MllpCodec(message_factory, "transcribe", SecretRedactor(), validate_wire_types=False)
    periodic_send = next(
        Packetiser().send_audio(memoryview(Random(0).randbytes(1050 * BYTES_PER_MS)))
    )
    expected = [codec.encode(send.message, send.attachment) for send in expand_step(periodic_send)]
    assert len(expected) == 10
    assert list(codec.encode_periodic_send(periodic_send)) == expected
