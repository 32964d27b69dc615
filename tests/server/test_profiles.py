import json
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import boto3
import pytest
from moto.server import ThreadedMotoServer

from reference_server.errors import SetupError
from reference_server.profiles.sqlite import SqliteStore
from tests.support.server import END, make_aws_environment, make_config, make_speech, run_server

UPDATE, READ = "/translate/update-profile", "/translate/profile?src_lang=en&tgt_lang=de"
PAIR = {"src_lang": "en", "tgt_lang": "de"}


@pytest.fixture(scope="module")
def server():
    with run_server("--tier-delays=30,0,0", "--hedge-delay=0.05") as server:
        yield server


@pytest.fixture(params=["sqlite", "dynamodb"])
def start_server(request, tmp_path, monkeypatch):
    """Return a function that starts a server on one shared store."""
    if request.param == "sqlite":
        yield lambda: run_server(f"--profiles={tmp_path}/new dïrectory/profiles.db")
        return
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    env = make_aws_environment(f"http://127.0.0.1:{moto.get_host_and_port()[1]}")
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    boto3.Session().client("dynamodb", endpoint_url=env["AWS_ENDPOINT_URL"]).create_table(
        TableName="profiles",
        KeySchema=[{"AttributeName": "pair", "KeyType": "HASH"}],
        AttributeDefinitions=[{"AttributeName": "pair", "AttributeType": "S"}],
        BillingMode="PAY_PER_REQUEST",
    )
    yield lambda: run_server("--profiles=dynamodb:profiles", env=env)
    moto.stop()


def test_concurrent_updates_persist_after_sigkill(start_server):
    changes = {
        "pre_buffer_min_words": 2,
        "pre_buffer_max_words": 9,
        "pre_buffer_max_s": 2.5,
        "smart_chunking": False,
        "skip_post_stitcher": True,
        "max_sentence_s": 7.25,
        "prompt": "Sei höflich. '; DROP TABLE",
        "hedge_delay_s": 0.3,
    }
    with start_server() as server, ThreadPoolExecutor(8) as threads:
        assert server.request_http(UPDATE, PAIR | {"prompt": "to be replaced"})[0] == 200
        replies = threads.map(
            lambda item: server.request_http(UPDATE, PAIR | dict([item])), changes.items()
        )
        assert [status for status, _ in replies] == [200] * 8
    with start_server() as server:  # the first server was stopped with SIGKILL
        assert json.loads(server.request_http(READ)[1]) == PAIR | changes
        reset = json.loads(server.request_http(UPDATE, PAIR | {"hedge_delay_s": None})[1])
        assert reset == PAIR | changes | {"hedge_delay_s": 1.0}


def test_update_applies_only_to_new_streams_of_that_pair(server):
    requests = [*make_speech("short-1"), END]
    change = {"skip_post_stitcher": True, "pre_buffer_max_words": 3, "hedge_delay_s": 0.3}
    with server.open_stream(make_config(tgt_lang="ja")) as earlier:
        earlier.call.initial_metadata()
        body = json.dumps({"src_lang": "en-GB", "tgt_lang": "JA"} | change, indent=1)
        assert server.request_http(UPDATE, body.replace("\n", "\r\n").encode("utf-8-sig"))[0] == 200
        earlier.send(*requests)
        assert earlier.read_next("sentence").source_text == "The children play in the garden."
    assert len(server.get_sentences([make_config(tgt_lang="de"), *requests])) == 1
    changed = server.get_sentences([make_config(tgt_lang="ja"), *requests])
    assert [sentence.source_text for sentence in changed] == ["The children play", "in the garden."]
    assert changed[0].translation_status == "secondary"
    assert changed[0].translation_latency_ms >= 298


@pytest.mark.parametrize(
    ("body", "field"),
    [
        (PAIR | {"prompt": "kept out", "hedge_delay_s": -1}, "hedge_delay_s"),
        (PAIR | {"hedge_delay_s": "1"}, "hedge_delay_s"),
        (PAIR | {"hedge_delay": 1}, "hedge_delay"),
        (PAIR | {"smart_chunking": 1}, "smart_chunking"),
        (PAIR | {"pre_buffer_max_words": 10**30}, "pre_buffer_max_words"),
        (PAIR | {"prompt": "x" * 4001}, "prompt"),
        ({"src_lang": "en"}, "tgt_lang"),
        ({"src_lang": 1, "tgt_lang": "de"}, "src_lang"),
        (b"[]", "body"),
        (b"\xff", "body"),
        (b'{"hedge_delay_s": NaN}', "body"),
    ],
)
def test_invalid_update_reports_field_and_changes_nothing(server, body, field):
    before = server.request_http(READ)
    status, text = server.request_http(UPDATE, body)
    assert (status, json.loads(text)["field"]) == (400, field)
    assert server.request_http(READ) == before


def test_oversized_and_browser_updates_are_rejected(server):
    assert server.request_http(UPDATE, PAIR | {"prompt": "x" * 70_000})[0] == 413
    assert server.request_http(UPDATE, PAIR | {"prompt": "x"}, {"Origin": "null"})[0] == 403


def test_newer_database_format_is_rejected(tmp_path):
    with closing(sqlite3.connect(tmp_path / "profiles.db")) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(SetupError, match="format version is 2"):
        SqliteStore(str(tmp_path / "profiles.db"))
