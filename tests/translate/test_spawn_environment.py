"""The environment of a server that `--spawn` starts."""

import json
import shlex
import sys

from tests.support.cli import run_harness
from tests.support.server import reserve_port

WRITE_ENVIRONMENT = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1], 'w'))"


def test_a_spawned_server_inherits_no_sdk_setting_and_gets_the_mock_endpoint(tmp_path):
    inherited = {
        "ANTHROPIC_API_KEY": "users-own",
        "ANTHROPIC_AUTH_TOKEN": "users-own",
        "ANTHROPIC_BASE_URL": "http://127.0.0.1:9/users-own",
        "ANTHROPIC_BEDROCK_BASE_URL": "http://127.0.0.1:9/users-own",
        "AWS_BEDROCK_RUNTIME_ENDPOINT": "http://127.0.0.1:9/users-own",
        "MY_BEDROCK_URL": "https://bedrock-runtime.users-own.amazonaws.com",
        "MY_MODEL": "sonnet",
    }
    path = tmp_path / "environment.json"
    command = shlex.join([sys.executable, "-c", WRITE_ENVIRONMENT, str(path)])
    with reserve_port() as port:
        run_harness(
            "check", f"127.0.0.1:{port}", "--spawn", command, out=tmp_path / "out", env=inherited
        )
    environment = json.loads(path.read_text())
    assert [name for name, value in environment.items() if "users-own" in value] == []
    mock_url = environment["AWS_ENDPOINT_URL"]
    assert mock_url.startswith("http://127.0.0.1:")
    for name in inherited:
        if name.endswith(("_URL", "_ENDPOINT")):
            assert environment[name] == mock_url, name
    assert environment["MY_MODEL"] == "sonnet"
