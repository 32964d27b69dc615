"""The product as users install it: in a clean environment, outside the checkout."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


def run_command(*command, cwd=None, code=0):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=cwd)
    assert process.returncode == code, process.stdout + process.stderr
    return process.stdout + process.stderr


def build_wheel(directory):
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", directory, CHECKOUT)
    [wheel] = directory.glob("*.whl")
    top_level = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in top_level if not name.endswith(".dist-info")} == {
        "harness",
        "hibiki_assets",
        "reference_server",
    }
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_works_in_a_vendor_directory(source, tmp_path):
    requirement = build_wheel(tmp_path) if source == "wheel" else f"git+{CHECKOUT.as_uri()}"
    run_command(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, command = (tmp_path / "venv/bin" / name for name in ("pip", "hibiki-harness"))
    run_command(pip, "install", "-q", "-c", CHECKOUT / "constraints.txt", requirement)
    installed = {package["name"].lower() for package in json.loads(list_packages(pip))}
    assert not installed & {"ctranslate2", "faster-whisper", "onnxruntime", "torch"}

    vendor = tmp_path / "vendor répo"
    for name in ("protos", "fixtures", "scenarios", "harness", "reference_server"):
        (vendor / name).mkdir(parents=True)
        (vendor / name / "__init__.py").write_text("raise SystemExit('the vendor was imported')")
    (vendor / "protos/translation.proto").write_text("not the bundled proto")
    (vendor / "fixtures/manifest.json").write_text("[]")

    assert "pass, quick suite" in run_command(command, "check", "bundled", cwd=vendor)
    assert "commit_latency_ms" in run_command(command, "load", "bundled", cwd=vendor)
    assert len(list(vendor.glob("reports/*/report.html"))) == 2
    assert "[whisper]" in run_command(command, "serve", "--port=0", cwd=vendor, code=2)


def list_packages(pip):
    return subprocess.run([pip, "list", "--format=json"], capture_output=True, check=True).stdout
