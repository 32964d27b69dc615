import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from hibiki_assets import PROTOS
from tests.support.cli import run_harness

RECIPES = Path(__file__).parents[1] / "docs" / "recipes"
GITHUB = yaml.safe_load((RECIPES / "github-actions.yml").read_text())["jobs"]["conformance"]
GITLAB = yaml.safe_load((RECIPES / "gitlab-ci.yml").read_text())["conformance"]


def check_arguments(commands):
    """What follows the target."""
    (command,) = (c for c in commands if c.startswith("hibiki-harness check "))
    return shlex.split(command)[3:]


def test_both_recipes_run_one_command_that_pins_requires_and_waits():
    arguments = check_arguments(GITLAB["script"])
    assert arguments == check_arguments(step.get("run", "") for step in GITHUB["steps"])
    assert {"--proto", "--require", "--wait"} <= set(arguments)


@pytest.mark.slow
def test_the_command_passes_and_writes_what_the_recipes_publish(reference_address, tmp_path):
    shutil.copytree(PROTOS, tmp_path / "protos")
    run = run_harness("check", reference_address, *check_arguments(GITLAB["script"]), cwd=tmp_path)
    assert run.code == 0, run.text
    published = [*GITLAB["artifacts"]["paths"], GITLAB["artifacts"]["reports"]["junit"]]
    assert [path for path in published if not (tmp_path / path).exists()] == []


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint, from conda-forge")
def test_actionlint_accepts_the_workflow():
    command = ["actionlint", RECIPES / "github-actions.yml"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
