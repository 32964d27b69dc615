"""The harness changes a profile only if it has a restore request, and always restores it."""

import asyncio
import json
import signal
import subprocess
import time
import urllib.request

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from harness.support.errors import SetupError
from harness.translate.options import HttpRequest, ProfileChange
from harness.translate.translator_mock.controller import apply_profile_change
from tests.support.cli import COMMAND, run_harness
from tests.support.hedge import run_tiers_command
from tests.support.server import run_server


async def run_with_api(run_scenario, failing_request=""):
    """Run `run_scenario(change, requests_log)`, logging each request's start and end."""
    requests_log = []

    async def handle(request):
        requests_log.append(body := await request.text())
        await asyncio.sleep(0.05)
        requests_log.append(f"{body} done")
        return web.Response(status=500 if body == failing_request else 200)

    app = web.Application()
    app.router.add_post("/", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        url = str(server.make_url("/?key=secret"))
        requests = (HttpRequest(url, body=body) for body in ("apply", "restore"))
        await run_scenario(ProfileChange(2, *requests), requests_log)
    assert requests_log == ["apply", "apply done", "restore", "restore done"]


def test_profile_is_restored_despite_repeated_cancellation():
    async def run_scenario(change, requests_log):
        async def use_change():
            async with apply_profile_change(change, None):
                await asyncio.Event().wait()

        task = asyncio.create_task(use_change())
        while not task.done():
            await asyncio.sleep(0.005)
            if requests_log:
                task.cancel()
        assert task.cancelled()

    asyncio.run(run_with_api(run_scenario))


@pytest.mark.parametrize(("refused", "message"), [("apply", "not be changed"), ("restore", "left")])
def test_failed_request_is_reported_without_its_url(refused, message):
    async def run_scenario(change, requests_log):
        with pytest.raises(SetupError, match=message) as error:
            async with apply_profile_change(change, None):
                pass
        assert "secret" not in str(error.value)

    asyncio.run(run_with_api(run_scenario, refused))


def test_change_without_a_restore_request_is_rejected(tmp_path):
    target = tmp_path / "target.toml"
    target.write_text(
        'address = "127.0.0.1:9"\n[translate.profile]\nhedge_delay_s = 2\n'
        'apply = {url = "http://127.0.0.1:9/"}\n'
    )
    run = run_harness("check", target, out=tmp_path / "out")
    assert run.code == 2
    assert "restore" in run.stderr


def test_ctrl_c_restores_a_running_servers_profile(tmp_path):
    with (
        run_tiers_command() as variables,
        run_server("--tiers=aws", env=variables) as server,
    ):
        api = f"http://127.0.0.1:{server.ready['http_port']}/translate"

        def get_hedge_delay():
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"{api}/profile?src_lang=en&tgt_lang=de", timeout=20) as reply:
                return json.load(reply)["hedge_delay_s"]

        def format_request(seconds):
            body = json.dumps({"src_lang": "en", "tgt_lang": "de", "hedge_delay_s": seconds})
            return f"{{url = '{api}/update-profile?key=very-secret', body = '{body}'}}"

        target = tmp_path / "target.toml"
        target.write_text(
            f'address = "{server.address}"\nours = true\n'
            '[translate]\npairs = ["en:ja", "en:de"]\nhedge_delay_s = 1\n'
            f'tiers.url = "{variables["AWS_ENDPOINT_URL"]}"\n'
            f"[translate.profile]\nhedge_delay_s = 2\napply = {format_request(2)}\n"
            f"restore = {format_request(None)}\n"
        )
        command = [*COMMAND, "check", str(target), "--only=profile", f"--out={tmp_path / 'out'}"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as check:
            while get_hedge_delay() != 2:
                assert check.poll() is None
                time.sleep(0.05)
            check.send_signal(signal.SIGINT)
            assert check.wait(60) == 3
        assert get_hedge_delay() == 1
    written = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert written
    assert not any(b"very-secret" in path.read_bytes() for path in written)
