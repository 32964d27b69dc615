"""One fault for each group of rules, through real servers."""

from tests.support.cli import run_harness

FAULTS = {
    "reflection-is-stale": "schema.sources-agree",
    "early-audio-wrong-status": "ordering.audio-before-config",
    "session-id-required": "config.empty-session-id",
    "pts-must-match-length": "audio.last-sample-pts",
    "pts-padded-below-zero": "pts.follows-client-clock",
    "flush-closes-stream": "flush.stream-stays-open",
    "end-drops-pending": "end.emits-pending",
    "shutdown-closes-ok": "lifecycle.shutdown-status",
    "tertiary-called-secondary": "hedge.status-tells-winner",
    "trailing-row-shows-last-word": "live.text-only-grows",
    "profiles-kept-in-memory": "profile.survives-restart",
    "character-cut-in-half": "speech.clean-text",
}


def test_a_fault_of_each_group_violates_its_rule(tmp_path):
    run = run_harness("selftest", "--only", ",".join(FAULTS), out=tmp_path, timeout=400)
    assert run.code == 0, run.text
    assert {case["name"] for case in run.result["cases"]} == FAULTS.keys()
    for case in run.result["cases"]:
        assert FAULTS[case["name"]] in case["broken"]
        assert f"FAULT {case['name']}:" in (tmp_path / case["folder"] / "server.log").read_text()
    assert "pass, selected cases; 12 of 12 faults caught" in run.stdout
