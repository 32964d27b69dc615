"""The MLLP service, through sockets."""

import signal

import grpc
import pytest
from grpc import StatusCode

from hibiki_assets.fixtures import clips
from tests.support.cli import run_harness
from tests.support.mllp import (
    PASSWORD,
    Client,
    Code,
    Request,
    build_pcm,
    join_final_text,
    pb,
    run_mllp_server,
    split_packets,
    write_users_file,
)
from tests.support.server import make_config, run_server
from tests.support.waiting import wait_until

TEXT = clips()["short-1"].text
AUTHENTICATED_RPCS = {
    "GetTranscribeSystemsInfo": None,
    "Speech2TextInfo": None,
    "Transcribe": [Request(system_id=1)],
    "Speech2Text": [Request(system_id=1)],
    "AddASRNode": pb.AddASRNodeRequest(),
    "ListASRNodes": None,
    "RemoveASRNode": pb.RemoveASRNodeRequest(),
}


@pytest.fixture(scope="module")
def ana(tmp_path_factory):
    users = write_users_file(
        tmp_path_factory.mktemp("users"),
        brief="token_lifetime_s = 6",
        single="max_streams = 1",
        limited="quota_s = 2",
    )
    with run_mllp_server(users, "--max-streams=3", f"--mllp-user=bob:{PASSWORD}:x") as client:
        yield client


def get_status(client, name):
    try:
        list(client.call(name, AUTHENTICATED_RPCS[name]))
    except grpc.RpcError as error:
        return error.code()
    return StatusCode.OK


def test_login_requires_correct_password_and_logs_no_secret(ana):
    assert ana.log_in().auth_token not in ("", ana.token)
    assert ana.log_in("bob", f"{PASSWORD}:x").code == 0
    for user, password in [("ana", "wrong"), ("ana", ""), ("", ""), (PASSWORD, PASSWORD)]:
        assert ana.log_in(user, password) == pb.AuthTokenResponse(code="ERR")
    assert PASSWORD not in ana.server.read_log()
    assert ana.token not in ana.server.read_log()


@pytest.mark.parametrize("name", AUTHENTICATED_RPCS)
def test_rpc_requires_valid_token(ana, name):
    as_bob = ana.token.replace(b"ana".hex(), b"bob".hex())
    for token in (None, "", "wrong", as_bob):
        assert get_status(Client(ana.server, token), name) is StatusCode.PERMISSION_DENIED
    admin_only = StatusCode.PERMISSION_DENIED if "Node" in name else StatusCode.OK
    assert get_status(ana, name) is admin_only


def test_open_stream_continues_after_token_expiry(ana):
    brief = ana.as_user("brief")
    with brief.stream() as stream:
        wait_until(lambda: get_status(brief, "Speech2TextInfo") is StatusCode.PERMISSION_DENIED)
        stream.send(*split_packets(build_pcm("short-1")), None)
        assert join_final_text(stream.call) == TEXT


@pytest.mark.parametrize("size", [251, 3200, 1_000_000])
def test_text_is_independent_of_packet_size(ana, size):
    responses, code = ana.transcribe(*split_packets(build_pcm("short-1", 800, "short-2"), size))
    assert code is StatusCode.OK
    assert [r.hyp_novar for r in responses if r.eos] == [TEXT, clips()["short-2"].text]
    assert any(r.hyp_var.startswith("The children") for r in responses)
    assert all(r.HasField("status") for r in responses)


def test_tokens_are_returned_at_their_audio_position(ana):
    audio, split_offset = build_pcm("short-1"), 32 * clips()["short-1"].words[1].end_ms + 1
    responses, _ = ana.transcribe(
        Request(token="<a>"),
        *split_packets(audio[:split_offset]),
        Request(token="¿qué  tal?"),
        Request(token="<b>"),
        *split_packets(audio[split_offset:]),
        Request(token="<end>"),
    )
    assert join_final_text(responses) == "<a> The children ¿qué  tal? <b> play in the garden. <end>"


def test_all_tokens_are_returned_above_pending_limit(ana):
    tokens = [f"<{number}>" for number in range(600)]
    responses, _ = ana.transcribe(
        *split_packets(build_pcm(50)), *(Request(token=t) for t in tokens)
    )
    assert join_final_text(responses).split() == tokens


@pytest.mark.parametrize("empty", [Request(), Request(data=b"")])
def test_empty_packet_ends_a_segment(ana, empty):
    with ana.stream() as stream:
        stream.send(*split_packets(build_pcm("short-1")[: 32 * 720]), empty)
        assert next(r for r in stream.call if r.eos).hyp_novar == "The children"


@pytest.mark.parametrize(
    ("requests", "code"),
    [
        ([Request(system_id=99)], "ERR_UNKNOWN_SYSTEM"),
        ([Request()], "ERR_UNKNOWN_SYSTEM"),
        ([Request(data=bytes(2))], "ERR_WRONG_FORMAT"),
        ([Request(token="<a>")], "ERR_WRONG_FORMAT"),
        ([Request(system_id=1)] * 2, "ERR_WRONG_FORMAT"),
        ([Request(system_id=1), Request(data=bytes(3))], "ERR_WRONG_FORMAT"),
        ([Request(system_id=1), Request(token="x" * 10_001)], "ERR_WRONG_FORMAT"),
    ],
)
def test_invalid_request_returns_status_with_details(ana, requests, code):
    (response,) = ana.call("Transcribe", requests)
    assert Code.Name(response.status.code) == code
    assert response.status.details


def test_available_decoders_count_streams_of_both_protocols(ana):
    wait_until(lambda: ana.get_decoder_counts() == (3, 3))
    with ana.stream(), ana.stream(), ana.server.open_stream(make_config()):
        wait_until(lambda: ana.get_decoder_counts() == (3, 0))
        assert next(ana.call("Speech2TextInfo")).slots == 0
        assert ana.transcribe()[0][0].status.code == Code.ERR_NO_RECO_AVAILABLE
    wait_until(lambda: ana.get_decoder_counts() == (3, 3))


def test_concurrent_stream_limit_is_enforced(ana):
    single = ana.as_user("single")
    with single.stream():
        assert single.transcribe() == ([], StatusCode.RESOURCE_EXHAUSTED)
    wait_until(lambda: single.transcribe()[1] is StatusCode.OK)


def test_audio_within_quota_is_transcribed_before_rejection(ana):
    limited = ana.as_user("limited")
    responses, code = limited.transcribe(*split_packets(build_pcm("short-1", 400, "short-2")))
    assert (join_final_text(responses), code) == (TEXT, StatusCode.RESOURCE_EXHAUSTED)
    assert limited.transcribe() == ([], StatusCode.RESOURCE_EXHAUSTED)


def test_usage_persists_after_sigkill(tmp_path):
    users = write_users_file(tmp_path, limited="quota_s = 1.5", daily="max_daily_streams = 1")
    for expected in (StatusCode.OK, StatusCode.RESOURCE_EXHAUSTED):
        with run_mllp_server(users, f"--mllp-usage={tmp_path / 'usage.sqlite'}") as client:
            assert (
                client.as_user("limited").transcribe(*split_packets(build_pcm(1000)))[1] is expected
            )
            assert client.as_user("daily").transcribe()[1] is expected


def test_shutdown_delivers_pending_words():
    with run_mllp_server() as client, client.stream() as stream:
        stream.send(*split_packets(build_pcm("short-1")[: 32 * 800]))
        next(r for r in stream.call if "play" in r.hyp_var)  # "children" is now complete
        client.server.process.send_signal(signal.SIGTERM)
        assert next(r for r in stream.call if r.eos).hyp_novar.startswith("The children")
        assert stream.call.code() is StatusCode.UNAVAILABLE


@pytest.mark.parametrize("stray_name", ["", "admin"])
def test_there_is_no_default_account(stray_name):
    with run_server(env={"MLLP_USER": stray_name, "MLLP_PASSWORD": ""}) as server:
        for login in (("", ""), ("admin", ""), ("admin", "admin")):
            assert Client(server).log_in(*login).code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"--mllp-user={PASSWORD}", "NAME:SECRET"),
        (f"--mllp-users ana:{PASSWORD}", "--mllp-users: No such file"),
        (f"--mllp-user ana {PASSWORD}", "unrecognized arguments: ***"),
        (f"--mlp-user=ana:{PASSWORD}", "unrecognized arguments: --mlp-user=***"),
        (f"--mllp-password {PASSWORD}", "unrecognized arguments: --mllp-password ***"),
    ],
)
def test_invalid_option_error_omits_secret(arguments, message):
    process = run_harness(
        "serve", "--engine=simulated", "--port=0", "--profiles=:memory:", *arguments.split()
    )
    assert process.code == 2
    assert message in process.stderr
    assert PASSWORD not in process.text
