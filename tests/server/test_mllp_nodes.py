"""Reference servers used as MLLP nodes of each other."""

import signal
from contextlib import ExitStack

import pytest
from grpc import StatusCode

from hibiki_assets.fixtures import clips
from tests.support.mllp import (
    Code,
    Request,
    build_pcm,
    join_final_text,
    run_mllp_server,
    split_packets,
)
from tests.support.waiting import wait_until

TEXT = clips()["short-1"].text


def run_node(decoders, *options, **settings):
    return run_mllp_server("--mllp-admin=ana", f"--max-streams={decoders}", *options, **settings)


def get_port(client):
    return client.server.ready["port"]


def finish_stream(stream):
    stream.send(*split_packets(build_pcm("short-1"), 999), Request(token="<end>"), None)
    return join_final_text(stream.call)


def test_node_cycle_shares_decoders_and_node_failure_is_isolated():
    with run_node(1) as front, run_node(2) as node, ExitStack() as streams:
        assert "itself" in front.change_node("Add", get_port(front), "localhost").details
        for host, number in [("", 1), ("127.0.0.1", 0), ("unix:/tmp/x", 1)]:
            assert "host must be" in front.change_node("Add", number, host).details
        assert front.change_node("Add", get_port(node)).code == 0
        assert node.change_node("Add", get_port(front)).code == 0
        assert "already" in front.change_node("Add", get_port(node), "localhost").details
        assert front.list_nodes() == [("127.0.0.1", get_port(node))]
        assert front.get_decoder_counts() == node.get_decoder_counts() == (3, 3)

        remote, local, interrupted = (streams.enter_context(front.stream()) for _ in range(3))
        wait_until(lambda: front.get_decoder_counts() == node.get_decoder_counts() == (3, 0))
        assert front.transcribe()[0][0].status.code == Code.ERR_NO_RECO_AVAILABLE
        assert finish_stream(remote) == f"{TEXT} <end>"

        node.server.process.kill()
        (last,) = interrupted.call
        assert (last.status.code, bool(last.status.details)) == (Code.ERR_RECO, True)
        assert finish_stream(local) == f"{TEXT} <end>"
        wait_until(lambda: front.get_decoder_counts() == (1, 1))
        assert join_final_text(front.transcribe(*split_packets(build_pcm("short-1")))[0]) == TEXT
        assert [front.change_node("Remove", get_port(node)).code for _ in range(2)] == [0, 1]
        assert "UNAVAILABLE" in front.change_node("Add", get_port(node)).details


def test_removed_node_finishes_streams_and_its_systems_are_unlisted():
    languages = ("--mllp-language=es:Spanish", "--mllp-language=en:English")
    with run_node(1) as front, run_node(2, *languages) as node:
        front.change_node("Add", get_port(node))
        listed = [(s.id, s.info.id, s.num_decoders) for s in front.call("GetTranscribeSystemsInfo")]
        assert listed == [(1, "simulated-en", 3), (2, "simulated-es", 2)]
        with front.stream() as stream:
            assert node.get_decoder_counts() == (2, 1)
            assert front.change_node("Remove", get_port(node)).code == 0
            assert [s.num_decoders for s in front.call("GetTranscribeSystemsInfo")] == [1]
            assert finish_stream(stream) == f"{TEXT} <end>"


SLOW_TO_DRAIN = """
import asyncio, sys
from reference_server import cli
from reference_server.mllp.stream import TranscribeStream

async def end_segment(self, *, requested, original=TranscribeStream._end_segment):
    await asyncio.sleep(1.5)  # exceeds the gRPC server's stop grace period
    await original(self, requested=requested)

TranscribeStream._end_segment = end_segment
sys.exit(cli.main())
"""


def test_shutdown_waits_for_the_pending_words_of_a_relayed_stream():
    with run_node(1) as front, run_node(2, program=("-c", SLOW_TO_DRAIN)) as node:
        front.change_node("Add", get_port(node))
        with front.stream() as stream:
            assert node.get_decoder_counts() == (2, 1)
            stream.send(*split_packets(build_pcm("short-1")[: 32 * 800]))
            next(r for r in stream.call if "play" in r.hyp_var)
            front.server.process.send_signal(signal.SIGTERM)
            assert next(r for r in stream.call if r.eos).hyp_novar.startswith("The children")
            assert stream.call.code() is StatusCode.UNAVAILABLE
            assert "shutting down" in stream.call.details()


@pytest.mark.slow
def test_adding_node_requires_matching_key():
    with run_node(1) as keyed, run_node(1, env={"MLLP_NODE_KEY": ""}) as keyless:
        for front, node in [(keyed, keyless), (keyless, keyed)]:
            assert "MLLP_NODE_KEY" in front.change_node("Add", get_port(node)).details
            assert front.list_nodes() == []


@pytest.mark.slow
def test_unresponsive_node_is_excluded_until_it_recovers():
    with run_node(1) as front, run_node(2) as node:
        front.change_node("Add", get_port(node))
        with front.stream() as stream:
            node.server.process.send_signal(signal.SIGSTOP)
            assert next(stream.call).status.code == Code.ERR_RECO
        assert front.get_decoder_counts() == (1, 1)
        node.server.process.send_signal(signal.SIGCONT)
        wait_until(lambda: front.get_decoder_counts() == (3, 3))
