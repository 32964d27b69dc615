"""The MLLP group's own client, unmodified, in a venv of its own: it needs an older protobuf."""

import json
import subprocess
import sys

import pytest

from hibiki_assets.fixtures import clips
from tests.support.mllp import PASSWORD, build_pcm, run_mllp_server

# Its own pins do not run on Python 3.14, and it uses an argument that protobuf 5 dropped.
PINS = ("MLLPStreamingClient==1.0.1", "protobuf==3.20.3", "grpcio==1.86.1", "typing_extensions")
PROGRAM = """
import json, os, sys
from MLLPStreamingClient import MLLPStreamingClient

def audio():
    for path in sys.argv[2:]:
        with open(path, "rb") as file:
            yield from iter(lambda: file.read(250), b"")
        yield "<mark>"
        yield None

client = MLLPStreamingClient("127.0.0.1", sys.argv[1], "ana", os.environ["MLLP_PASSWORD"])
(system,) = client.Speech2TextInfo()
print(json.dumps([system, list(client.Speech2Text(system["info"]["id"], audio))]))
"""


@pytest.mark.slow
def test_the_public_client_transcribes_speech(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv" / "bin" / "python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", *PINS], check=True)
    names = ("short-1", "medium-1")
    for name in names:
        (tmp_path / name).write_bytes(build_pcm(name))
    with run_mllp_server("--max-streams=7") as client:
        completed = subprocess.run(
            [python, "-c", PROGRAM, str(client.server.ready["port"]), *names],
            cwd=tmp_path,
            env={"MLLP_PASSWORD": PASSWORD},  # and no proxy
            stdout=subprocess.PIPE,
            check=True,
            timeout=60,
        )
    system, responses = json.loads(completed.stdout)
    assert (system["slots"], system["info"]["langs"]) == (7, [{"code": "en", "text": "English"}])
    final = " ".join(filter(None, (response["final_text"] for response in responses)))
    assert final == " ".join(f"{clips()[name].text} <mark>" for name in names)
    assert any(response["ongoing_text"] for response in responses)
    assert {response["status"]["code"] for response in responses} == {0}
