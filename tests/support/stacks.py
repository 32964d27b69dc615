"""Runs `check --spawn` on the servers in tests/stacks."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from hibiki_assets import fixtures
from tests.support.cli import run_harness
from tests.support.server import reserve_port
from tests.support.vendor import PROTO

STACKS = Path(__file__).parents[1] / "stacks"
COMMANDS = {
    "grpc-js": ["node", STACKS / "grpc_js/server.js"],
    "anthropic": [sys.executable, STACKS / "anthropic_server.py"],
}
FINGERPRINT_SAMPLES = 16


def require_node_packages():
    if not (shutil.which("node") and (STACKS / "grpc_js/node_modules").is_dir()):
        pytest.skip("requires Node.js and `npm ci` in tests/stacks/grpc_js")


def find_nginx():
    return (
        shutil.which("nginx")
        or shutil.which("/usr/sbin/nginx")
        or pytest.skip("nginx is not installed")
    )


def write_fingerprints(path):
    """Map each clip's text to the samples at its peak, by which the servers recognise it."""
    fingerprints = {}
    for name, clip in fixtures.clips().items():
        samples = fixtures.samples(name)
        fingerprints[clip.text] = samples[samples.argmax() :][:FINGERPRINT_SAMPLES].tobytes().hex()
    path.write_text(json.dumps(fingerprints))
    return path


def check_stack(stack, directory, *options, nginx_directives=None, target_tables=None, env=None):
    """With `nginx_directives`, even empty ones, the server runs behind nginx."""
    directory.mkdir(exist_ok=True)
    fingerprints_path = write_fingerprints(directory / "fingerprints.json")
    with reserve_port() as port, reserve_port() as proxy_port:
        command = [*COMMANDS[stack], port, PROTO, fingerprints_path]
        target = f"127.0.0.1:{port}"
        if nginx_directives is not None:
            arguments = [find_nginx(), directory, nginx_directives, proxy_port, port]
            command = [sys.executable, STACKS / "nginx_proxy.py", *arguments, *command]
            target = f"127.0.0.1:{proxy_port}"
        if target_tables:
            (directory / "target.toml").write_text(f'address = "{target}"\n{target_tables}')
            target = directory / "target.toml"
        spawn = shlex.join(map(str, command))
        return run_harness(
            "check", target, "--spawn", spawn, *options, out=directory / "out", env=env, timeout=600
        )
