"""Accounts, tokens, usage and transcripts, with no socket and a fake clock."""

import asyncio
import sqlite3

import pytest

from reference_server.errors import RpcStatusError, SetupError
from reference_server.mllp.accounts import Account, read_accounts
from reference_server.mllp.auth import Authenticator, Caller
from reference_server.mllp.messages import StatusError, pb
from reference_server.mllp.stream import TranscribeStream
from reference_server.mllp.transcript import Transcript
from reference_server.mllp.usage import Usage
from reference_server.recogniser import Update, Word
from tests.support.server_fakes import FailingRecogniser


@pytest.fixture(autouse=True)
def no_login_in_the_environment(monkeypatch):
    monkeypatch.delenv("MLLP_USER", raising=False)


def test_users_file_accepts_bom_crlf_and_unicode(tmp_path, monkeypatch):
    monkeypatch.setenv("ITS_SECRET", "hunter2\r\n")
    path = tmp_path / "my usérs.toml"
    path.write_bytes('\ufeff[users."josé"]\r\nsecret_env = "ITS_SECRET"\r\n'.encode())
    account = read_accounts([], str(path), [])["josé"]
    assert (account.secret, account.admin) == ("hunter2", False)
    assert "hunter2" not in repr(account)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"[users.a]\nsecret = hunter2", "line 2"),
        (b"[users.a]\nsecret = 'hunter2'\nquota = 1", "user 'a'.*unknown field `quota`"),
        (b"[users.a]\nsecret_env = 'hunter2'", "is not set"),
        (b"[users.a]\nadmin = true", "one of secret and"),
        (b"[users]\na = 'hunter2'", "Expected `object`"),
        (b"format = 2\n[users]", "format"),
        (b"[users.b]\nsecret = 'hunter2'", "twice"),
        ("[users]".encode("utf-16"), "UTF-8"),
    ],
)
def test_invalid_users_file_error_omits_secrets(tmp_path, text, message):
    (tmp_path / "users.toml").write_bytes(text)
    with pytest.raises(SetupError, match=message) as caught:
        read_accounts(["b:hunter2"], str(tmp_path / "users.toml"), [])
    assert "hunter2" not in str(caught.value)


def test_token_is_valid_until_expiry_date():
    now = [1000.5]
    accounts = {"a": Account("s", token_lifetime_s=60)}
    authenticator = Authenticator(accounts, "", lambda: now[0])
    token, expiry = authenticator.log_in("a", "s")
    now[0] = expiry - 0.01
    assert (expiry, authenticator.verify_token(token).name) == (1061, "a")
    with pytest.raises(RpcStatusError, match="not valid"):
        Authenticator(accounts, "", lambda: now[0]).verify_token(token)
    now[0] = expiry
    with pytest.raises(RpcStatusError, match="expired"):
        authenticator.verify_token(token)


def test_daily_limit_resets_at_midnight_and_the_quota_does_not():
    now = [86_399.0]
    usage = Usage(":memory:", lambda: now[0])
    caller = Caller("a", Account(quota_s=1, max_daily_streams=1))
    with usage.track_stream(caller):
        assert usage.consume_quota(caller, 20_000) == 20_000
    with pytest.raises(RpcStatusError, match="max_daily_streams"):
        usage.check_limits(caller)
    now[0] += 1
    with usage.track_stream(caller):
        assert usage.consume_quota(caller, 20_000) == 12_000


def test_unknown_usage_database_format_is_rejected(tmp_path):
    sqlite3.connect(tmp_path / "usage").execute("PRAGMA user_version = 7").connection.close()
    with pytest.raises(SetupError, match=r"format version is 7.*--mllp-usage"):
        Usage(str(tmp_path / "usage"))


def test_token_is_emitted_after_preceding_words():
    sent = []
    transcript = Transcript(" ", sent.append)
    transcript.tokens.append((1000, "<t>"))
    transcript.apply_update(Update(hypothesis="won"), watermark=0)
    transcript.apply_update(Update([Word("one", 0, 1200), Word("two", 1200, 2000)]), watermark=2000)
    transcript.apply_update(Update(utterance_ended=True), watermark=9000)
    assert [(r.hyp_novar, r.hyp_var, r.eos) for r in sent] == [
        ("", "won", False),
        ("one <t>", "", False),
        ("", "two", False),
        ("two", "", True),
    ]


def test_recogniser_failure_returns_err_reco():
    class FailingFactory:
        def open(self, options, listener):
            raise RuntimeError("out of memory")

    async def run():
        return await anext(TranscribeStream(FailingFactory(), "en").run(None))

    with pytest.raises(StatusError) as caught:
        asyncio.run(run())
    assert caught.value.code == "ERR_RECO"


@pytest.mark.parametrize("fails_in", ["listener", "feed", "drain"])
def test_confirmed_words_precede_err_reco(fails_in):
    async def iter_requests():
        yield pb.TranscribeRequest(data=bytes(3200))

    async def run():
        async for response in TranscribeStream(FailingRecogniser(fails_in), "en").run(
            iter_requests()
        ):
            received.append(response)

    received = []
    with pytest.raises(StatusError) as caught:
        asyncio.run(run())
    assert caught.value.code == "ERR_RECO"
    assert [(r.hyp_novar, r.eos) for r in received if r.hyp_novar] == [("so far", True)]


def test_title_does_not_end_a_segment_and_a_quoted_sentence_does():
    sent = []
    words = [Word(text, 0, 0) for text in ("Dr.", "Lee", "said", '"No."', "Then")]
    Transcript(" ", sent.append).apply_update(Update(words), watermark=0)
    assert [r.hyp_novar for r in sent if r.eos] == ['Dr. Lee said "No."']
