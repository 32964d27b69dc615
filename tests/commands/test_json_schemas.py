"""The published schemas are current, and validate real files."""

import json
import re
import tomllib
from pathlib import Path

import msgspec
import pytest
import yaml
from jsonschema import Draft202012Validator

from harness.cli.main import main
from harness.commands.reference_files import SCHEMAS
from harness.protocol.registry import PROTOCOLS
from harness.results.common import CaseResult, SelftestResult
from hibiki_assets import SCENARIOS
from tests.support.cli import run_harness
from tests.support.reports import KINDS, Page, compare_with_a_copy, make_result

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "reports/example"


def find_errors(name, document):
    schema = json.loads((ROOT / f"schemas/{name}.schema.json").read_text())
    return [error.message for error in Draft202012Validator(schema).iter_errors(document)]


def test_the_published_schemas_are_current(tmp_path):
    assert main(["schemas", f"--out={tmp_path}"]) == 0
    generated, published = (
        {path.name: json.loads(path.read_text()) for path in directory.iterdir()}
        for directory in (tmp_path, ROOT / "schemas")
    )
    assert generated == published, "Run: hibiki-harness schemas --out schemas"
    for schema in generated.values():
        Draft202012Validator.check_schema(schema)


def test_the_command_lists_prints_and_suggests(capsys):
    main(["schemas"])
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == list(SCHEMAS)
    main(["schemas", "profile"])
    assert json.loads(capsys.readouterr().out)["title"] == "A load profile"
    assert main(["schemas", "reslt"]) == 2
    assert "Did you mean 'result'?" in capsys.readouterr().err


@pytest.mark.parametrize("directory", [*PROTOCOLS, "load"])
def test_bundled_files(directory):
    name = "profile" if directory == "load" else f"scenario-{directory}"
    files = (SCENARIOS / directory).glob("*.yaml")
    documents = [
        document for path in files for document in yaml.safe_load_all(path.read_text()) if document
    ]
    assert documents
    for document in documents:
        assert find_errors(name, document) == []
    assert find_errors(name, {**documents[0], "abuot": ""})


def test_a_target_file():
    target = tomllib.loads("""
        address = "localhost:50053"
        tls.ca = "ca.pem"
        metadata.authorization.env = "TOKEN"
        bounds.sentence_s = 20
        rename.TranslatedSentence.source_text = "original"
        translate.pairs = ["en:ja"]
        mllp.language = "en"
    """)
    assert find_errors("target", target) == []
    assert find_errors("target", {**target, "translate": {"pair": []}})
    assert find_errors("target", {**target, "adress": ""})


def test_known_failures():
    entry = {"rule": "live.rate", "reason": "Our view is slower."}
    assert find_errors("known-failures", {"known_failures": [entry]}) == []
    assert find_errors("known-failures", {"known_failures": [{"rule": "live.rate"}]})


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_result(kind, tmp_path):
    name = "comparison" if kind.startswith("compare") else "result"
    result = json.loads(msgspec.json.encode(make_result(kind, tmp_path)))
    assert find_errors(name, result) == []
    required_keys = {"check": "scenarios", "load": "streams", "capacity": "capacity_streams"}
    del result[required_keys.get(kind, "runs")]
    assert find_errors(name, result)


def test_selftest_result():
    case = CaseResult(name="late", protocol="mllp", kind="fault", trips=("a.b",), outcome="caught")
    run = {"summary": "", "problems": [], "started_at": "", "seconds": 1, "versions": {}}
    saved = SelftestResult(verdict="pass", rules_without_fault=[], cases=[case], **run)
    result = json.loads(msgspec.json.encode(saved))
    assert find_errors("selftest", result) == []
    result["cases"][0]["outcome"] = "lost"
    assert len(find_errors("selftest", result)) == 1


def test_the_example_is_current_and_names_no_machine(tmp_path):
    saved = json.loads((EXAMPLE / "result.json").read_text())
    assert find_errors("result", saved) == []
    assert main(["replay", str(EXAMPLE), f"--out={tmp_path}"]) == 1
    generated, published = (Page((f / "report.html").read_text()) for f in (tmp_path, EXAMPLE))
    assert generated.with_class("timeline")
    remedy = "Run: hibiki-harness replay reports/example --out reports/example"
    assert generated.shape == published.shape, remedy
    for path in EXAMPLE.rglob("*.*"):
        assert not re.search(r"/(home|Users|tmp|work|root)/", path.read_text()), path


@pytest.mark.parametrize(
    "command",
    [
        "check bundled --fault=pts-in-the-future --only=pts-epoch",
        pytest.param(
            "check bundled --protocol=mllp --fault=mllp-token-twice", marks=pytest.mark.slow
        ),
        pytest.param(
            "load bundled --fault=pts-in-the-future --duration=10s", marks=pytest.mark.slow
        ),
        pytest.param(
            "capacity bundled --fault=pts-in-the-future --streams=1 --duration=10s",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_real_run_matches_the_schema_and_renders_its_failure(command, tmp_path):
    run = run_harness(*command.split(), out=tmp_path)
    assert run.code == 1, run.text
    assert find_errors("result", run.result) == []
    assert Page((tmp_path / "report.html").read_text()).with_class("timeline")
    assert all(rule in (tmp_path / "summary.md").read_text() for rule in run.with_outcome("fail"))
    compare_with_a_copy(tmp_path, tmp_path)
    assert find_errors("comparison", json.loads((tmp_path / "comparison.json").read_text())) == []
