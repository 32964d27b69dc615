import json
import re
import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from harness.audio.manifest import AudioInfo
from harness.cli.main import main
from harness.compare.inputs import LoadedResult
from harness.compare.regression import compare_groups
from harness.core.evaluation import RuleResult
from harness.core.settings import Thresholds
from harness.results.common import CheckResult, TargetInfo
from harness.results.comparison import Comparison
from harness.results.load import (
    CapacityResult,
    GeneratorStats,
    LoadResult,
    Rate,
    SloResult,
    StreamCounts,
    Window,
)
from harness.results.profile import Profile
from harness.results.statistics import MISS, Histogram, PercentileSummary, compute_t_quantile
from tests.support.cli import run_harness
from tests.support.noise import generate_correlated_noise

MEDIANS = {"commit_latency_ms": 800, "speech_lag_ms": 1900, "first_text_ms": 600, "end_ms": 300}
UNIT_SAMPLES = np.exp(np.random.default_rng(0).normal(0, 0.15, 3000))
AUDIO = AudioInfo(
    digest="a" * 64, synthetic=True, files=1, seconds=9, speech_seconds=5, located_by=["vad"]
)


def make_result_fields(rules=None, **changes):
    outcomes = {"pts.ordered": "pass"} if rules is None else rules
    return {
        "verdict": "pass",
        "summary": "pass",
        "protocol": "any",
        "target": TargetInfo(name="server"),
        "started_at": "2027-01-01T00:00:00+00:00",
        "seconds": 60,
        "versions": {},
        "bounds": Thresholds(),
        "rules": [
            RuleResult(id=rule, group="pts", level="must", outcome=outcome, statement="")
            for rule, outcome in outcomes.items()
        ],
    } | changes


def make_load(factor=1.0, kind=LoadResult, **changes):
    """`factor` scales the primary metric."""
    histograms = {"commit_latency_ms": Histogram.from_values(UNIT_SAMPLES * 800 * factor)}
    fields = {
        "command": "load",
        "profile": Profile(),
        "audio": AUDIO,
        "audio_seconds": 100,
        "audio_reuse": 1,
        "streams": StreamCounts(200, 200),
        "primary_metric": "commit_latency_ms",
        "histograms": histograms,
        "generator": GeneratorStats(),
    }
    return kind(**fields | make_result_fields(**changes))


def make_capacity(streams, **changes):
    changes = {"failing_streams": (streams or 0) + 1, "command": "capacity"} | changes
    return make_load(kind=CapacityResult, capacity_streams=streams, **changes)


def make_check(**outcomes):
    return CheckResult(command="check", suite="quick", scenarios=[], **make_result_fields(outcomes))


def compare_runs(before, after):
    groups = [
        [LoadedResult(Path("r"), run.command, run) for run in group] for group in (before, after)
    ]
    return compare_groups(groups)


def get_changes(comparison):
    return {m.name: m.change for m in comparison.measures if m.change != "same"}


@pytest.fixture
def run_compare(tmp_path, capsys, monkeypatch):
    """Saves each group (a result or a list of results); returns the exit code and output."""
    monkeypatch.chdir(tmp_path)

    def run_compare(*groups, options=()):
        names = [f"côté {number}" for number in range(len(groups))]
        for name, group in zip(names, groups, strict=True):
            runs = dict(enumerate(group)) if isinstance(group, list) else {"": group}
            for key, result in runs.items():
                Path(name, str(key)).mkdir(parents=True, exist_ok=True)
                Path(name, str(key), "result.json").write_bytes(msgspec.json.encode(result))
        code = main(["compare", *names, *options])
        return code, "".join(capsys.readouterr())

    return run_compare


def measure_regression_rate(runs, noise, factor, trials):
    """The fraction of trials that report a regression. Each metric has independent noise."""
    random_generator = np.random.default_rng(runs)

    def build(factor):
        histograms = {
            name: Histogram.from_values(
                UNIT_SAMPLES * median * random_generator.normal(1, noise) * scale
            )
            for (name, median), scale in zip(MEDIANS.items(), (factor, 1, 1, 1), strict=True)
        }
        errors = random_generator.binomial(20_000, 0.08 * random_generator.normal(1, noise))
        within, failed = (
            random_generator.binomial(200, 0.95),
            int(random_generator.binomial(200, 0.01)),
        )
        rates = {
            "word_error_rate": Rate(errors / 20_000, errors, 20_000),
            "streams_within_slo": Rate(within / 200, within, 200),
            "failed_streams": Rate(failed / 200, failed, 200),
        }
        return make_load(histograms=histograms, rates=rates)

    pools = [[build(f) for _ in range(150)] for f in (1, factor)]
    verdicts = [
        compare_runs(
            *([pool[n] for n in random_generator.choice(150, runs, False)] for pool in pools)
        ).verdict
        for _ in range(trials)
    ]
    return verdicts.count("fail") / trials


@pytest.mark.parametrize("runs", [1, 2, 3, 5])
def test_identical_builds_rarely_give_a_false_positive(runs):
    assert measure_regression_rate(runs, 0.03, 1.0, 300) <= 0.02


def test_repeated_runs_measure_greater_noise():
    assert measure_regression_rate(5, 0.12, 1.0, 200) <= 0.07


@pytest.mark.parametrize(("runs", "factor"), [(1, 1.35), (3, 1.2), (5, 1.15)])
def test_a_real_regression_is_detected(runs, factor):
    assert measure_regression_rate(runs, 0.03, factor, 100) >= 0.95


@pytest.mark.parametrize(
    ("probability", "degrees_of_freedom", "table"),
    [(0.95, 5, 2.015), (0.999, 5, 5.893), (0.995, 10, 3.169)],
)
def test_t_quantiles_match_the_table(probability, degrees_of_freedom, table):
    assert compute_t_quantile(probability, degrees_of_freedom) == pytest.approx(table, rel=0.01)


def test_one_run_per_group_notes_that_noise_is_assumed(run_compare):
    code, text = run_compare(make_load(), make_load(1.13))
    assert code == 0
    assert "noise between runs is unknown" in text
    assert "within the noise margin. Add runs" in text


def test_a_regression_is_named_and_saved(run_compare):
    code, text = run_compare(make_load(), make_load(1.5), options=["--out", "côté 1"])
    assert code == 1
    assert "regression commit_latency_ms.p50 went from" in text
    saved = msgspec.json.decode(Path("côté 1/comparison.json").read_bytes(), type=Comparison)
    assert saved.measures[0].after_mean == pytest.approx(1200, rel=0.02)
    assert (saved.verdict, [run.side for run in saved.runs]) == ("fail", [0, 1])
    assert Path("côté 1/result.json").exists()


def test_the_minimum_effect_applies_to_runs_without_noise(run_compare):
    before, after = ([make_load(f, seconds=n) for n in range(10)] for f in (1, 1.07))
    assert run_compare(before, after)[0] == 0
    assert run_compare(before, after, options=["--min-effect", "5%"])[0] == 1
    with pytest.raises(SystemExit):
        run_compare(before, after, options=["--min-effect", "0.05"])


def test_copies_of_a_run_do_not_count_as_repeats(run_compare):
    code, text = run_compare([make_load()] * 5, [make_load(1.12)] * 5)
    assert (code, "1 baseline load run, 1 candidate" in text) == (0, True)


def test_improvements_and_tiny_times_pass():
    assert set(get_changes(compare_runs([make_load()], [make_load(0.5)])).values()) == {"improved"}
    assert get_changes(compare_runs([make_load(0.002)], [make_load(0.01)])) == {}
    assert get_changes(compare_runs([make_load(-0.1)], [make_load(-0.101)])) == {}


def test_dropping_slow_samples_is_no_improvement():
    values = np.where(UNIT_SAMPLES > 1.1, MISS, UNIT_SAMPLES * 800)
    comparison = compare_runs(
        [make_load()], [make_load(histograms={"commit_latency_ms": Histogram.from_values(values)})]
    )
    assert comparison.verdict == "fail"
    assert get_changes(comparison)["commit_latency_ms.missed"] == "regressed"


def make_load_with_misses(misses, samples=3000):
    values = np.concatenate([UNIT_SAMPLES[: samples - misses] * 800, [MISS] * misses])
    return make_load(histograms={"commit_latency_ms": Histogram.from_values(values)})


def test_a_percentile_that_becomes_a_miss_has_regressed(run_compare):
    # The miss rate grows by less than its own minimum effect.
    assert get_changes(compare_runs([make_load_with_misses(12)], [make_load_with_misses(40)])) == {
        "commit_latency_ms.p99": "regressed"
    }
    code, text = run_compare(
        make_load_with_misses(12), make_load_with_misses(40), options=["--out", "both"]
    )
    assert code == 1
    assert re.search(r"commit_latency_ms.p99 went from [\d,]+ ms to a miss\.\n", text)
    assert "a miss" in Path("both/report.html").read_text()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (make_load_with_misses(40), make_load_with_misses(41)),
        (make_load_with_misses(0, 90), make_load_with_misses(1, 90)),
        (make_load_with_misses(28), make_load_with_misses(32)),
    ],
)
def test_a_missed_percentile_needs_a_comparable_baseline_and_a_significant_miss_rate(before, after):
    assert get_changes(compare_runs([before], [after]))["commit_latency_ms.p99"] == "not-judged"


def test_a_rule_or_an_slo_that_newly_fails_is_a_regression():
    def make_slos(outcome):
        return [SloResult(slo="x<=1", metric="x", percentile=None, limit=1, outcome=outcome)]

    def get_regressions(before, after):
        return compare_runs([before], [after]).regressions

    assert get_regressions(
        make_load(slos=make_slos("pass")), make_load(1.01, slos=make_slos("fail"))
    )
    assert not get_regressions(
        make_load(slos=make_slos("fail")), make_load(1.01, slos=make_slos("fail"))
    )
    baseline = [make_load(rules={"a.b": "pass"}), make_load(1.01, rules={"a.b": "not-exercised"})]
    assert compare_runs(baseline, [make_load(1.02, rules={"a.b": "fail"})]).regressions


def test_failed_streams_rates_and_rules_are_compared():
    def make_within_slo(streams):
        return make_load(rates={"streams_within_slo": Rate(streams / 200, streams, 200)})

    def make_failed_streams(streams):
        return make_load(rates={"failed_streams": Rate(streams / 200, streams, 200)})

    assert get_changes(compare_runs([make_failed_streams(0)], [make_failed_streams(30)])) == {
        "failed_streams": "regressed"
    }
    assert get_changes(compare_runs([make_within_slo(200)], [make_within_slo(170)])) == {
        "streams_within_slo": "regressed"
    }
    assert get_changes(compare_runs([make_within_slo(170)], [make_within_slo(200)])) == {
        "streams_within_slo": "improved"
    }
    assert compare_runs([make_load()], [make_load(rules={"pts.ordered": "fail"})]).verdict == "fail"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"profile": Profile(streams=21)}, "profile's streams: 20 in côté 0, 21 in côté 1"),
        ({"profile": Profile(seed=2)}, "differ in seed"),
        ({"audio": replace(AUDIO, digest="b" * 64)}, "differ in audio"),
        ({"options": {"pairs": ["en:de"]}}, "differ in the option pairs"),
        ({"bounds": Thresholds(commit_s=60)}, "differ in the bound commit_s"),
        ({"rules": {"pts.ordered": "skipped"}}, "Run both with the same --skip"),
        ({"latency_definition": 2}, "Record côté 0 again"),
        ({"protocol": "other"}, "differ in protocol"),
        ({"verdict": "none", "problems": ["It was\x1b cut."]}, r"inconclusive: It was\x1b cut."),
        (
            {"verdict": "fail", "generator": GeneratorStats(is_on_schedule=False)},
            "fell behind the send schedule",
        ),
        ({"profile": Profile(name="steered")}, "changed in the web UI"),
        ({"histograms": {}}, "commit_latency_ms.p50 could not be compared"),
        (
            {"histograms": {"commit_latency_ms": Histogram.from_values([5000] * 3)}},
            "fewer than 7 samples",
        ),
    ],
)
def test_incompatible_or_inconclusive_runs_give_no_verdict(run_compare, change, reason):
    code, text = run_compare(make_load(), make_load(3, **change))
    assert (code, reason in text) == (3, True), text


@pytest.mark.parametrize(("pair", "code"), [("en:ja", 0), ("en:de", 3)])
def test_a_stored_result_without_pairs_has_the_default_pair(run_compare, pair, code):
    candidate = make_load(protocol="translate", options={"pairs": [pair]})
    assert run_compare(make_load(protocol="translate"), candidate)[0] == code


def test_names_and_paths_in_a_profile_do_not_matter():
    other = make_load(profile=Profile(name="mine", about="words", audio=("/elsewhere",)))
    assert compare_runs([make_load()], [other]).verdict == "pass"


def test_runs_too_noisy_to_show_anything_do_not_pass():
    comparison = compare_runs(
        [make_load(f) for f in (0.4, 1, 2)], [make_load(f) for f in (0.6, 1.5, 3)]
    )
    assert (comparison.verdict, "too noisy" in comparison.problems[0]) == ("none", True)


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        (make_capacity(200), make_capacity(190, factor=2), 0),
        (make_capacity(200), make_capacity(160), 1),
        (make_capacity(200), make_capacity(0, verdict="fail"), 1),
        (make_capacity(200), make_capacity(300, profile=Profile(streams=300, duration_s=130)), 0),
        (
            make_capacity(200),
            make_capacity(0, verdict="fail", profile=Profile(rise_s=3, warmup_s=3)),
            1,
        ),
        (make_capacity(200), make_capacity(200, profile=Profile(stream_s=30)), 3),
        (make_capacity(4), make_capacity(3), 0),
        (make_capacity(200), make_capacity(None), 3),
        (make_capacity(200), make_capacity(100, failing_streams=None), 3),
    ],
)
def test_capacity(run_compare, before, after, code):
    assert run_compare(before, after)[0] == code


@pytest.mark.parametrize(
    ("candidate", "code", "expected_cells"),
    [
        ({"a": "pass"}, 0, "pass"),
        ({"a": "fail"}, 1, "fail regressed"),
        ({"a": "warn"}, 0, "warn weakened"),
        ({"a": "skipped"}, 3, "skipped not evaluated"),
        ({"a": "not-exercised"}, 3, "not exercised not evaluated"),
        ({}, 3, "absent not evaluated"),
    ],
)
def test_the_rule_comparison_table(run_compare, candidate, code, expected_cells):
    first = make_check(a="pass", b="fail")
    exit_code, text = run_compare(first, first, make_check(**candidate, b="fail", c="pass"))
    rows = [" ".join(line.split()) for line in text.splitlines()]
    assert exit_code == code
    assert "Rule Level Run 1 Run 2 Run 3" in " ".join(rows)
    assert {
        f"a must pass pass {expected_cells}",
        "b must fail fail fail",
        "c must absent absent pass",
    } <= set(rows)


def test_a_baseline_that_passed_nothing_gives_no_verdict(run_compare):
    assert run_compare(make_check(a="not-exercised"), make_check(a="pass"))[0] == 3


@pytest.mark.parametrize("outcome", ["skipped", "not-applicable", "not-exercised", None])
@pytest.mark.parametrize(
    "build", [lambda rules: make_check(**rules), lambda rules: make_load(rules=rules)]
)
def test_a_failure_of_a_rule_that_the_baseline_did_not_evaluate_is_a_regression(
    run_compare, build, outcome
):
    baseline = {"a": "pass"} | ({"b": outcome} if outcome else {})
    code, text = run_compare(build(baseline), build({"a": "pass", "b": "fail"}))
    assert (code, "b was not evaluated in the baseline; now fail" in text) == (1, True)


@pytest.mark.parametrize(("outcome", "code"), [("fail", 0), ("warn", 0), ("known-failure", 3)])
def test_a_failure_of_a_rule_that_the_baseline_violated(run_compare, outcome, code):
    assert run_compare(make_check(a="pass", b=outcome), make_check(a="pass", b="fail"))[0] == code


@pytest.mark.parametrize(
    ("reason", "excluded_rules", "code"),
    [
        ("any text", ["b"], 3),
        ("left out by --skip", [], 3),  # as version 0.1.0 stored it
        ("in the full suite only", [], 0),
    ],
)
def test_a_check_baseline_with_fewer_rules(run_compare, reason, excluded_rules, code):
    baseline = make_check(a="pass", b="skipped")
    baseline.rules[1].reason, baseline.excluded_rules = reason, excluded_rules
    assert run_compare(baseline, make_check(a="pass", b="pass"))[0] == code


def test_an_incomplete_check_does_not_pass(run_compare):
    candidate = replace(make_check(a="pass"), verdict="none", problems=["It was interrupted."])
    code, text = run_compare(make_check(a="pass"), candidate)
    assert (code, "inconclusive: It was interrupted." in text) == (3, True)


def test_a_load_baseline_with_skipped_rules_gives_no_verdict(run_compare):
    baseline = make_load(rules={"a": "pass", "speech.words": "skipped"})
    code, text = run_compare(baseline, make_load(0.5, rules={"a": "pass", "speech.words": "pass"}))
    assert (code, "speech.words" in text, "improved" in text) == (3, True, False)


@pytest.mark.parametrize("build", [make_load, lambda **changes: make_capacity(200, **changes)])
def test_only_rules_are_compared_across_latency_definitions(run_compare, build):
    assert run_compare(build(), build(latency_definition=2))[0] == 3
    assert run_compare(build(), build(latency_definition=2, rules={"pts.ordered": "fail"}))[0] == 1
    assert run_compare(build(latency_definition=2), build(latency_definition=2))[0] == 0


def test_a_result_without_a_latency_definition_has_the_first(run_compare):
    stored = msgspec.to_builtins(make_load())
    del stored["latency_definition"]
    assert run_compare(stored, make_load())[0] == 0
    assert run_compare(stored, make_load(latency_definition=2))[0] == 3


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ({"primary": 100}, {"primary": 48, "tertiary": 52}, 1),
        ({"primary": 100}, {"primary": 48, "secondary": 52}, 1),
        ({"primary": 50, "secondary": 50}, {"primary": 50, "tertiary": 50}, 1),
        ({"primary": 50, "tertiary": 50}, {"primary": 50, "secondary": 50}, 0),
        ({"primary": 98, "tertiary": 2}, {"primary": 96, "tertiary": 4}, 0),
        ({"large": 100}, {"large": 48, "small": 52}, 3),
        ({"large": 90, "small": 10}, {"large": 88, "small": 12}, 0),
    ],
)
def test_tier_shares_are_compared_although_latency_improves(run_compare, before, after, code):
    before, after = {"tiers": before}, {"tiers": after}
    assert run_compare(make_load(counts=before), make_load(0.5, counts=after))[0] == code
    assert (
        run_compare(make_capacity(100, counts=before), make_capacity(200, counts=after))[0] == code
    )


def test_capacity_that_is_gained_with_word_errors_is_a_regression(run_compare):
    def build(streams, errors):
        return make_capacity(streams, rates={"word_error_rate": Rate(errors / 5000, errors, 5000)})

    assert run_compare(build(100, 300), build(200, 1500))[0] == 1
    assert run_compare(build(100, 300), build(200, 310))[0] == 0


@pytest.mark.parametrize(
    ("before", "after", "code"),
    [
        ([400] * 8, [2200] * 8, 1),
        ([400] * 4, [2200] * 4, 3),
        ([400] * 8, [400] * 3 + [2200] * 3 + [9000] * 2, 3),
        ([400] * 8, [], 3),
        ([400] * 4, [450] * 4, 0),
        ([400], [], 0),
    ],
)
def test_a_much_slower_secondary_metric_never_passes(run_compare, before, after, code):
    def build(first_text_ms):
        result = make_load()
        result.histograms["first_text_ms"] = Histogram.from_values(first_text_ms)
        return result

    assert run_compare(build(before), build(after))[0] == code


def build_varying_run(generator, scales):
    """A run with one window of 40 samples for each factor in `scales`."""
    samples = 800 * scales[:, np.newaxis] * generator.choice(UNIT_SAMPLES, (len(scales), 40))
    windows = [
        Window(
            from_s=index,
            until_s=index + 1,
            state="measured",
            open_streams=20,
            streams=StreamCounts(),
            metrics={"commit_latency_ms": PercentileSummary(40, *percentiles)},
            rates={},
        )
        for index, percentiles in enumerate(np.percentile(samples, (50, 95, 99), 1).T.tolist())
    ]
    return make_load(
        histograms={"commit_latency_ms": Histogram.from_values(samples.ravel())},
        windows=windows,
        profile=Profile(duration_s=len(scales), warmup_s=0),
    )


def test_variation_that_both_runs_share_does_not_hide_a_regression():
    generator, scales = np.random.default_rng(3), np.repeat([1, 2, 1, 1.5, 0.7, 2, 1, 1.3], 10)
    before, after = (build_varying_run(generator, scales * factor) for factor in (1, 1.3))
    assert get_changes(compare_runs([before], [after]))["commit_latency_ms.p50"] == "regressed"


def test_one_run_per_group_allows_for_the_variation_within_each_run():
    generator = np.random.default_rng(2)

    def build(factor):
        noise = generate_correlated_noise(generator, 80, deviation=0.25, time_constant=4)
        return build_varying_run(generator, factor * np.exp(noise))

    def count_regressions(factor):
        return sum(compare_runs([build(1)], [build(factor)]).verdict == "fail" for _ in range(200))

    assert count_regressions(1) <= 14
    assert count_regressions(1.8) >= 190


def test_invalid_groups_are_usage_errors(run_compare):
    assert (
        run_compare(make_load())[0]
        == run_compare(make_load(), make_load(), make_load())[0]
        == run_compare(make_check(a="pass"))[0]
        == 2
    )
    code, text = run_compare(make_load(), make_check(a="pass"))
    assert (code, "results of one kind" in text) == (2, True)


@pytest.mark.parametrize(
    ("transform", "code", "message"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), 0, "pass, no regression"),
        (lambda text: text[:200], 2, "not a valid result"),
        (lambda text: "[]", 2, "not a valid result"),
        (lambda text: "{}", 2, "not a result of check, load or capacity"),
        (lambda text: text.replace('"format": 1', '"format": 2'), 2, "not in format 1"),
    ],
)
def test_result_file_validation(tmp_path, capsys, transform, code, message):
    text = json.dumps(msgspec.to_builtins(make_load()), indent=1)
    (tmp_path / "a.json").write_text(text)
    (tmp_path / "b.json").write_bytes(transform(text).encode())
    assert main(["compare", str(tmp_path / "a.json"), str(tmp_path / "b.json")]) == code
    assert message in "".join(capsys.readouterr())


@pytest.mark.slow
def test_results_written_by_check(tmp_path):
    run_harness("check", "bundled", "--only", "config", out=tmp_path / "all")
    run_harness("check", "bundled", "--only", "schema", out=tmp_path / "fewer")
    copy = shutil.copy(tmp_path / "all" / "result.json", tmp_path)
    assert run_harness("compare", tmp_path / "all", copy).code == 0
    fewer = run_harness("compare", tmp_path / "all", tmp_path / "fewer")
    assert (fewer.code, "no longer evaluated: config." in fewer.text) == (3, True)
    assert run_harness("compare", tmp_path / "all", tmp_path / "absent").code == 2


def test_a_run_is_not_compared_with_itself(run_compare):
    code, text = run_compare(make_load(), options=["./côté 0/result.json"])
    assert code == 2
    assert "is given more than once" in text


@pytest.mark.parametrize("name", ["check-translate-pass", "load", "capacity"])
def test_a_stored_result_does_not_regress_from_its_copy(name, tmp_path, capsys):
    stored = Path(__file__).parents[1] / "data/format-1" / name / "result.json"
    exit_code = main(
        ["compare", str(stored), shutil.copy(stored, tmp_path / "copy.json").as_posix()]
    )
    output = capsys.readouterr().out
    # The stored load run has too few samples for its SLO, so it is inconclusive.
    assert exit_code == (3 if name == "load" else 0), output
