"""Conversion between option values, configs and command lines."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from harness.cli import main
from harness.commands.config import CapacityConfig, CheckConfig, LoadConfig
from harness.commands.options import build_config, format_command, get_options
from harness.support.errors import UsageError


def run_in_shell(command, directory, **variables):
    """Run `command` with a `hibiki-harness` that prints its arguments as JSON."""
    program = directory / "hibiki-harness"
    program.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))")
    program.chmod(0o755)
    environment = {"PATH": str(directory), **variables}
    return subprocess.run(
        command, shell=True, env=environment, cwd=directory, capture_output=True, text=True
    )


def parse_config(argv):
    config_type, _ = main.CONFIG_COMMANDS[argv[0]]
    arguments = main._build_parser(argv).parse_intermixed_args(argv[1:])
    values = {name: getattr(arguments, name) for name in get_options(config_type)}
    return build_config(config_type, values)


@pytest.mark.parametrize(
    ("command", "config_type", "values"),
    [
        ("check", CheckConfig, {}),
        (
            "check",
            CheckConfig,
            {
                "proto": "-it's a $file; `é`.proto",
                "pairs": ["en:ja", "en:de"],
                "skip": "speech, hedge",
                "scenarios": [Path("my scenarios")],
                "strict": True,
                "wait_s": 1e-7,
                "hedge_delay_s": 0,
                "timeout_scale": 1e20,
            },
        ),
        (
            "load",
            LoadConfig,
            {"slos": ["commit_latency_ms.p95<=1500"], "web": True, "bind": "[::1]:0", "seed": 0},
        ),
        ("capacity", CapacityConfig, {"profile": "smoke", "duration_s": "1m30s", "workers": 0}),
    ],
)
def test_a_formatted_command_reproduces_its_config(command, config_type, values, tmp_path):
    config = build_config(config_type, {"target": "[::1]:7", **values})
    process = run_in_shell(format_command(command, config), tmp_path)
    assert parse_config(json.loads(process.stdout)) == config


def test_the_spawn_command_is_replaced_by_a_variable_that_the_shell_requires(tmp_path):
    config = CheckConfig(target="localhost:7", spawn="server --key 'hunter 2'")
    command = format_command("check", config)
    assert "hunter" not in command
    process = run_in_shell(command, tmp_path)
    assert (process.returncode != 0, process.stdout) == (True, "")
    assert "SPAWN_COMMAND: set it to the command that starts the server" in process.stderr
    process = run_in_shell(command, tmp_path, SPAWN_COMMAND=config.spawn)
    assert parse_config(json.loads(process.stdout)) == config


def test_text_and_python_values_build_equal_configs():
    argv = ["load", "bundled", "--duration=1m", "--skip=a,b", "--skip=c", "--processes=2", "--web"]
    values = {"duration_s": 60, "skip": ["a", "b", "c"], "workers": 2, "web": 8089}
    expected = LoadConfig(
        target="bundled", duration_s=60, skip=("a", "b", "c"), workers=2, web=("127.0.0.1", 8089)
    )
    assert (
        parse_config(argv) == build_config(LoadConfig, {"target": "bundled", **values}) == expected
    )


@pytest.mark.parametrize(("prefix", "label"), [(None, "wait_s"), ("--hibiki-", "--hibiki-wait")])
def test_an_error_names_the_option_as_the_caller_spells_it(prefix, label):
    with pytest.raises(UsageError, match=f"^{label}: '-1' is not a duration"):
        build_config(CheckConfig, {"wait_s": -1}, prefix)
