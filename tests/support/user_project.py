"""A user's project outside the checkout, with the files from the Python guide."""

import os
import re
import subprocess
import sys
import xml.etree.ElementTree as ElementTree
from dataclasses import dataclass
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "guides" / "python.md").read_text()


def write_examples(directory):
    for code, name in re.findall(r"```python\n(# (\S+)\n.*?)```", PAGE, re.DOTALL):
        (directory / name).write_text(code)


def run_in_directory(directory, *command):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    env["TMPDIR"] = str(directory)
    return subprocess.run(
        command, cwd=directory, env=env, capture_output=True, text=True, timeout=300
    )


@dataclass
class PytestRun:
    code: int
    text: str
    outcomes: dict[str, str]  # from its JUnit file: passed, failure, error or skipped


def run_pytest(directory, *arguments):
    junit = directory / "junit.xml"
    process = run_in_directory(
        directory, sys.executable, "-m", "pytest", f"--junitxml={junit}", *arguments
    )
    cases = ElementTree.parse(junit).iter("testcase") if junit.exists() else ()
    outcomes = {case.get("name"): case[0].tag if len(case) else "passed" for case in cases}
    return PytestRun(process.returncode, process.stdout + process.stderr, outcomes)
