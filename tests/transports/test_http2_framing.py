"""Responses parse identically for any frame boundaries and any read boundaries."""

import gzip
from itertools import pairwise

from hyperframe.frame import PingFrame, SettingsFrame
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.transports.http2 import Pacer, TransportStats, framing
from harness.transports.http2.connection import Connection
from harness.transports.http2.sockets import RECEIVE_BUFFER
from tests.support.http2_client import RecordingListener, finish_call
from tests.support.http2_peer import (
    GRPC_HEADERS,
    encode_data,
    encode_headers,
    encode_message,
    encode_trailers,
)

# Bodies that resemble a frame or a message expose a parser with a wrong offset.
BODIES = st.binary(max_size=40) | st.sampled_from(
    [encode_data(encode_message(b"decoy")), encode_message(b"decoy")]
)


class FakeSocket:
    unwritten = b""

    def watch(self, on_readable, on_drained):
        self.on_readable = on_readable

    def receive(self, part):
        RECEIVE_BUFFER[: len(part)] = part
        self.read = lambda limit: len(part)
        self.on_readable()

    def write(self, data): ...

    def close(self): ...


def open_fake_call():
    fake_socket, listener = FakeSocket(), RecordingListener()
    connection = Connection(fake_socket, "", Pacer(), TransportStats(), lambda connection: None)
    connection.start(SettingsFrame().serialize())
    request_headers = framing.build_request_headers("http", "a", "/b", ())
    listener.call = connection.open(request_headers, listener, retry=lambda call: call.cancel())
    return fake_socket, listener


def split_at(data, offsets):
    return [data[start:end] for start, end in pairwise(sorted({0, len(data), *offsets}))]


def split_randomly(draw, parts):
    """Splits the same bytes again, at some of the current boundaries and at random offsets."""
    data = b"".join(parts)
    boundaries = [
        sum(map(len, parts[:index])) for index in range(len(parts)) if draw(st.booleans())
    ]
    return split_at(data, boundaries + draw(st.lists(st.integers(0, len(data)), max_size=6)))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.tuples(BODIES, st.booleans()), max_size=5), st.data())
def test_messages_are_independent_of_frame_and_read_boundaries(messages, choices):
    draw = choices.draw
    stream = [
        encode_message(gzip.compress(body) if is_compressed else body, is_compressed)
        for body, is_compressed in messages
    ]
    frames = [encode_headers([*GRPC_HEADERS, ("grpc-encoding", "gzip")])]
    for part in split_randomly(draw, stream):
        padding = draw(st.none() | st.integers(0, 20))
        flags = [] if padding is None else ["PADDED"]
        frames.append(encode_data(part, pad_length=padding or 0, flags=flags))
        frames += [PingFrame(0).serialize()] * draw(st.booleans())
    frames.append(encode_trailers(5))
    data = b"".join(frames)
    for reads in (split_randomly(draw, frames), split_at(data, range(len(data)))):
        fake_socket, listener = open_fake_call()
        for part in reads:
            fake_socket.receive(part)
        assert finish_call(listener).closes == [("NOT_FOUND", "", "server")]
        assert listener.messages == [body for body, _ in messages]


def test_fast_path_ignores_payload_that_resembles_frame():
    decoy = encode_data(encode_message(b"decoy"))
    fake_socket, listener = open_fake_call()
    fake_socket.receive(encode_headers())
    fake_socket.receive(encode_data(encode_message(decoy))[: -len(decoy)])
    fake_socket.receive(decoy)
    fake_socket.receive(encode_data(encode_message(encode_message(b"decoy"))[:5]))
    fake_socket.receive(decoy)
    listener.call.cancel()
    assert listener.messages == [decoy, encode_message(b"decoy")]


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(
    st.booleans(),
    st.lists(
        st.tuples(st.integers(0, 11), st.integers(0, 45), st.integers(0, 3), st.binary(max_size=12))
    ),
)
def test_random_frames_end_in_one_status_and_no_exception(has_headers, frames):
    fake_socket, listener = open_fake_call()
    random_frames = [
        len(body).to_bytes(3) + bytes([frame_type, flags]) + stream.to_bytes(4) + body
        for frame_type, flags, stream, body in frames
    ]
    fake_socket.receive(encode_headers() * has_headers + b"".join(random_frames))
    listener.call.half_close()
    listener.call.cancel()
    assert finish_call(listener).code != "OK"
