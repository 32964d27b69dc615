import asyncio
import base64
import contextlib
import sys
import threading
import time
import tracemalloc
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from aiohttp import web

from harness.load import telemetry as telemetry_module
from harness.load.telemetry import TelemetryCollector, prometheus
from harness.load.telemetry.prometheus import DCGM, parse_metrics, resolve_metric_names
from harness.load.telemetry.sources import Device
from harness.results.load import Telemetry, format_telemetry_lines
from harness.support.errors import UsageError
from tests.support.noise import generate_correlated_noise

T0 = 1_800_000_000.0
GPU = Device("GPU-a", "", "node/0", "H100")
LABELS = 'gpu="0",UUID="GPU-a",modelName="H100",Hostname="node"'
READING = {
    "utilisation_pct": 80,
    "sm_active_pct": 50,
    "throttled_pct": 100,
    "memory_mib": 2048,
    "power_w": 300,
    "energy_mj": 5e9,
}


def format_page(labels=LABELS, **values):
    lines = (
        f"# TYPE DCGM_FI_{name} counter\nDCGM_FI_{name}{{{labels}}} {value}\n"
        for name, value in values.items()
    )
    return "go_goroutines 7\n" + "".join(lines)


PAGE = format_page(
    DEV_GPU_UTIL=80,
    PROF_GR_ENGINE_ACTIVE=0.7,
    PROF_SM_ACTIVE=0.5,
    DEV_CLOCK_THROTTLE_REASONS=0x20,
    DEV_FB_USED=2048,
    DEV_FB_USED_PERCENT=0.1,
    DEV_POWER_USAGE=300,
    DEV_TOTAL_ENERGY_CONSUMPTION=5_000_000_000,
)


def test_both_generations_of_dcgm_names_read_alike():
    newer = format_page(
        LABELS.replace("Hostname", "hostname"),
        DEV_GPU_UTIL_RATIO=0.8,
        PROF_SM_UTIL_RATIO=0.5,
        DEV_CLOCKS_EVENT_REASONS=0x04,
        DEV_FB_USED_BYTES=2**31,
        DEV_BOARD_POWER_WATTS=300,
        DEV_GPU_ENERGY_JOULES_TOTAL=5e6,
    )
    for text in (PAGE, PAGE.replace("\n", "\r\n"), newer):
        assert parse_metrics(text, DCGM, "host") == {GPU: READING}


@pytest.mark.parametrize("blank", [2**63 - 14, 2**31 - 14, 2**47 + 2, "NaN", "+Inf"])
def test_dcgm_sentinel_values_are_not_readings(blank):
    text = format_page(DEV_GPU_UTIL=blank, DEV_FB_USED=5, DEV_CLOCK_THROTTLE_REASONS=1)
    assert parse_metrics(text, DCGM, "host") == {GPU: {"memory_mib": 5, "throttled_pct": 0}}


@pytest.mark.parametrize("label", ["pod", "hpc_job"])
@pytest.mark.parametrize("device_index", [0, 1, 2])
def test_per_pod_samples_do_not_replace_the_device_sample(label, device_index):
    pages = [
        format_page(f'{LABELS},{label}="{name}"', DEV_GPU_UTIL=utilisation, DEV_FB_USED=10)
        for name, utilisation in (("a", 85), ("b", 0))
    ]
    assert parse_metrics("".join(pages), DCGM, "host")[GPU]["utilisation_pct"] == 85
    pages.insert(
        device_index, format_page(f'{LABELS},{label}=""', DEV_GPU_UTIL=80, DEV_FB_USED=900)
    )
    assert parse_metrics("".join(pages), DCGM, "host") == {
        GPU: {"utilisation_pct": 80, "memory_mib": 900}
    }


def test_another_exporters_names():
    names = resolve_metric_names(
        ["memory_mib=smi_bytes/1048576", "utilisation_pct = smi_ratio*100"]
    )
    text = 'smi_bytes{uuid="u",name="L4\x1b"} 1048576\nsmi_ratio{uuid="u",name="L4\x1b"} 0.25\n'
    assert parse_metrics(text, names, "host") == {
        Device("u", "", "host/u", r"L4\x1b"): {"memory_mib": 1, "utilisation_pct": 25}
    }
    for override, message in (("power=x", "Did you mean 'power_w'"), ("power_w=x/0", "QUANTITY=")):
        with pytest.raises(UsageError, match=message):
            resolve_metric_names([override])


def create_collector(seconds, get_readings, sources=("127.0.0.1:1",), step=1):
    """A collector that was given readings on a fake clock."""
    collector = TelemetryCollector(sources)
    for second in range(0, seconds + 1, step):
        for status in collector.statuses:
            collector.record(status, T0 + second, get_readings(second))
    return collector


def test_a_twelve_hour_soak_is_exact_and_bounded():
    def get_readings(second):
        return {
            GPU: {
                "utilisation_pct": 99 if second == 5000 else 40 + 20 * (second >= 21_600),
                "memory_mib": 1000 + second / 36,
                "energy_mj": 250_000 * second,
            }
        }

    collector = create_collector(3600, get_readings, step=5)
    tracemalloc.start()
    for second in range(3605, 43_201, 5):
        collector.record(collector.statuses[0], T0 + second, get_readings(second))
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert allocated_bytes < 50_000
    telemetry = collector.summarise(T0, T0 + 43_200, streams=100, audio_seconds=100 * 43_200)
    (gpu,) = telemetry.gpus
    assert gpu.summary.utilisation_pct == pytest.approx(50, abs=0.1)
    assert gpu.summary.utilisation_max_pct == 99
    assert gpu.summary.memory_slope_mib_per_hour == pytest.approx(100, abs=0.1)
    assert (telemetry.energy_wh, telemetry.energy_wh_per_audio_hour) == (3000, 2.5)
    assert 180 <= len(gpu.at_s) == len(gpu.series["memory_mib"]) <= 360
    for at_s, mib in zip(gpu.at_s, gpu.series["memory_mib"], strict=True):
        assert mib == pytest.approx(1000 + at_s / 36, abs=1)
    assert msgspec.json.decode(msgspec.json.encode(telemetry), type=Telemetry) == telemetry


@pytest.mark.parametrize("phase", [1, 12, 29])
def test_a_30_second_refresh_neither_dilutes_nor_miscounts(phase):
    def get_readings(second):  # idle until 0, and then 360 W
        collected = (second + phase) // 30 * 30 - phase
        busy = collected >= 0
        return {GPU: {"utilisation_pct": 90 * busy, "energy_mj": 9e9 + 360_000 * busy * collected}}

    telemetry = create_collector(100, get_readings).summarise(T0, T0 + 100)
    assert telemetry.gpus[0].summary.utilisation_pct == 90
    assert telemetry.energy_wh == pytest.approx(10)
    assert "--collect-interval" in telemetry.notes[0]


@pytest.mark.parametrize("phase", [1, 12, 29])
def test_a_run_shorter_than_the_refresh_interval_has_no_metrics(phase):
    def get_readings(second):
        collected = (second + phase) // 30 * 30 - phase
        return {GPU: {"utilisation_pct": 90 * (collected >= 0), "power_w": 100 + collected}}

    telemetry = create_collector(26, get_readings).summarise(
        T0, T0 + 26, streams=8, audio_seconds=200
    )
    assert format_telemetry_lines(telemetry) == ["gpu        node/0 (H100): no readings"]
    assert telemetry.gpus[0].series == {}
    assert "may predate the load" in telemetry.notes[0]
    assert "--collect-interval" in telemetry.notes[0]


def test_a_capacity_level_excludes_cached_readings_of_the_previous_level():
    def get_readings(second):
        collected = second // 30 * 30
        return {GPU: {"utilisation_pct": 99 if collected < 95 else 40, "power_w": collected}}

    (gpu,) = create_collector(215, get_readings).summarise(T0 + 95, T0 + 215).gpus
    assert (gpu.summary.utilisation_pct, gpu.summary.utilisation_max_pct) == (40, 40)
    assert set(gpu.series["utilisation_pct"]) == {None, 40}


def test_an_exporter_that_stops_collecting_leaves_a_gap():
    collector = create_collector(
        600, lambda second: {GPU: {"power_w": 70, "energy_mj": 7e4 * min(second, 60)}}
    )
    assert collector.summarise(T0, T0 + 600).gpus[0].series["power_w"][-1] is None
    telemetry = collector.summarise(T0 + 200, T0 + 600)
    assert (telemetry.gpus[0].summary.power_w, telemetry.energy_wh) == (None, None)
    assert "No GPU metrics" in telemetry.notes[0]


@pytest.mark.parametrize(
    ("quantity", "value"),
    [
        ("utilisation_pct", 127_622),
        ("sm_active_pct", 250),
        ("memory_mib", 1e12),
        ("power_w", 4e6),
        ("energy_mj", 1e13),
        ("energy_mj", 0),
    ],
)
def test_an_impossible_sample_is_dropped(quantity, value):
    def summarise_with(corruption):
        def get_readings(second):
            reading = READING | {"energy_mj": 5e9 + 300_000 * second}
            return {GPU: reading | (corruption if second == 12 else {})}

        return create_collector(25, get_readings).summarise(T0, T0 + 25)

    telemetry = summarise_with({quantity: value})
    assert telemetry.gpus[0].summary == summarise_with({}).gpus[0].summary
    assert telemetry.gpus[0].summary.utilisation_pct == 80
    assert any(quantity in note for note in telemetry.notes) == (quantity != "energy_mj")


def summarise_memory(memory_mib):
    """`memory_mib` has one sample a second."""
    duration_s = len(memory_mib) - 1
    collector = create_collector(
        duration_s, lambda s: {GPU: {"memory_mib": memory_mib[s], "power_w": s % 2}}
    )
    return collector.summarise(T0, T0 + duration_s).gpus[0].summary


@pytest.mark.parametrize("drain_s", [3, 15, 30])
@pytest.mark.parametrize("mib_per_hour", [0, 360, -360])
def test_the_final_drain_is_excluded_from_the_memory_slope(drain_s, mib_per_hour):
    loaded = 20_000 + np.arange(130) * mib_per_hour / 3600
    summary = summarise_memory([*loaded, *np.linspace(18_000, 4000, drain_s)])
    assert summary.memory_slope_mib_per_hour == pytest.approx(mib_per_hour, abs=1)


def test_a_memory_trend_is_reported_only_beyond_the_noise():
    generator = np.random.default_rng(1)

    def count_trends(growth_mib):
        noise = (generate_correlated_noise(generator, 300, 200, 10) for _ in range(100))
        summaries = [summarise_memory(9000 + n + np.linspace(0, growth_mib, 300)) for n in noise]
        return sum(summary.memory_slope_mib_per_hour != 0 for summary in summaries)

    assert count_trends(0) <= 2
    assert count_trends(2000) >= 95


def test_one_allocation_is_no_memory_trend():
    summary = summarise_memory([8000] * 40 + [9000] * 260)
    assert summary.memory_slope_mib_per_hour == 0
    assert summary.memory_slope_margin_mib_per_hour > 0


def test_idle_gpus_are_excluded_from_the_totals():
    def get_readings(second):
        return {
            GPU: {"utilisation_pct": 80, "energy_mj": 360_000 * second},
            Device("GPU-b", "", "node/1", ""): {"utilisation_pct": 0, "energy_mj": 70_000 * second},
        }

    telemetry = create_collector(100, get_readings).summarise(
        T0, T0 + 100, streams=36, audio_seconds=3600
    )
    assert (telemetry.streams_per_gpu, telemetry.energy_wh_per_audio_hour) == (36, 10)
    assert telemetry.notes == ["Idle GPUs are excluded from the totals: node/1."]


def test_a_counter_that_is_reset():
    collector = create_collector(600, lambda second: {GPU: {"energy_mj": 360_000 * (second % 250)}})
    telemetry = collector.summarise(T0, T0 + 600)
    assert (telemetry.energy_wh, telemetry.notes) == (60, [])


def test_a_time_range_has_a_separate_summary_and_keeps_its_gaps():
    def get_readings(second):
        return (
            {} if 200 < second < 290 else {GPU: {"power_w": 100 + second % 2 + 260 * (second > 99)}}
        )

    collector = create_collector(300, get_readings)
    (gpu,) = collector.summarise(T0 + 100, T0 + 200, origin=T0).gpus
    assert gpu.summary.power_w == pytest.approx(360.5, abs=0.01)
    assert gpu.summary.energy_wh == pytest.approx(10, abs=0.02)
    assert (gpu.at_s[50], gpu.series["power_w"][50], gpu.summary.utilisation_pct) == (50, 100, None)
    gap = collector.summarise(T0 + 200, T0 + 300, audio_seconds=10)
    assert (gap.gpus[0].series["power_w"][50], gap.energy_wh_per_audio_hour) == (None, None)
    assert collector.summarise(T0 - 50, T0 - 40).gpus[0].series == {}


def test_a_board_counts_once_under_mig_and_behind_two_endpoints():
    text = "".join(
        format_page(
            f'{LABELS},GPU_I_ID="{n}",GPU_I_PROFILE="3g.40gb",pod="{pod}"',
            PROF_GR_ENGINE_ACTIVE=n / 4,
            DEV_POWER_USAGE=360,
        )
        for n in (1, 2)
        for pod in "ab"
    )
    collector = create_collector(
        110, lambda _: parse_metrics(text, DCGM, "host"), ["127.0.0.1:1", "127.0.0.1:2"]
    )
    telemetry = collector.summarise(T0 + 10, T0 + 110, streams=36, audio_seconds=3600)
    assert format_telemetry_lines(telemetry) == [
        "gpu        node/0 MIG 1 (H100 3g.40gb): utilisation 25%, 360 W",
        "gpu        node/0 MIG 2 (H100 3g.40gb): utilisation 50%, 360 W",
        "gpus       36.0 streams per GPU, 10.00 Wh per hour of audio",
    ]


def test_no_total_is_given_while_a_source_is_unknown():
    collector = TelemetryCollector(["127.0.0.1:1", "127.0.0.1:2"])
    collector.record(collector.statuses[0], T0, {GPU: READING})
    telemetry = collector.summarise(T0, T0 + 1, streams=10, audio_seconds=10)
    assert (len(telemetry.gpus), telemetry.streams_per_gpu, telemetry.energy_wh) == (1, None, None)


async def collect_telemetry(
    sources, until=lambda status: status.success_count + status.failure_count >= 3
):
    start_time = time.time()
    async with TelemetryCollector(sources, interval_s=0.01) as collector, asyncio.timeout(60):
        while not all(map(until, collector.statuses)):
            await asyncio.sleep(0.01)
    return collector.summarise(start_time - 1, time.time() + 1)


@contextlib.asynccontextmanager
async def run_exporter(handle_request):
    runner = web.ServerRunner(web.Server(handle_request), shutdown_timeout=0.1)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


def test_an_endpoint_with_credentials_that_fails_intermittently():
    requests = []

    async def handle_request(request):
        requests.append((request.path_qs, request.headers["Authorization"]))
        text = PAGE.replace(" 300", f" {300 + len(requests)}")
        return web.Response(status=503) if len(requests) == 2 else web.Response(text=text)

    async def collect_from_exporter():
        async with run_exporter(handle_request) as address:
            return await collect_telemetry(
                [f"http://me:s3cret%2F@{address}?token=s3cret"],
                lambda status: status.success_count > 4,
            )

    telemetry = asyncio.run(collect_from_exporter())
    basic = f"Basic {base64.b64encode(b'me:s3cret/').decode()}"
    assert requests[0] == ("/metrics?token=s3cret", basic)
    assert telemetry.gpus[0].summary.sm_active_pct == 50
    assert "has gaps: 1 of" in telemetry.notes[0]
    assert b"s3cret" not in msgspec.json.encode(telemetry)


@pytest.mark.parametrize(
    ("fault", "note"),
    [
        ("closed", "cannot connect"),
        ("hang", "no response within"),
        ("redirect", "HTTP status 302"),
        ("huge", "larger than"),
        ("html", "no GPU metrics"),
        ("garbled", "not in Prometheus's text format"),
        ("dropped", "truncated"),
    ],
)
def test_an_endpoint_failure_becomes_a_note(monkeypatch, fault, note):
    monkeypatch.setattr(telemetry_module, "TIMEOUT_S", 0.05 if fault == "hang" else 30)
    monkeypatch.setattr(prometheus, "MAX_BYTES", 10_000)

    async def handle_request(request):
        if fault == "hang":
            await asyncio.sleep(60)
        if fault == "dropped":
            request.transport.close()
        if fault == "redirect":
            return web.Response(status=302, headers={"Location": "/other"})
        texts = {"huge": PAGE * 100, "garbled": 'DCGM_FI_DEV_GPU_UTIL{gpu="0"} s3cret'}
        return web.Response(text=texts.get(fault, "<html>"))

    async def collect_from_exporter():
        async with run_exporter(handle_request) as address:
            url = f"http://me:s3cret@{address}/s3cret?token=s3cret"
            if fault != "closed":
                return await collect_telemetry([url])
        return await collect_telemetry([url])

    telemetry = asyncio.run(collect_from_exporter())
    assert (telemetry.gpus, format_telemetry_lines(telemetry)) == ([], [])
    assert note in telemetry.notes[0]
    assert "s3cret" not in telemetry.notes[0]


@pytest.mark.parametrize(
    "url",
    ["ftp://me:s3cret@127.0.0.1", "http://me:12/s3cret@127.0.0.1", "me:s3cret", "[s3cret", ""],
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(UsageError, match="--metrics") as caught:
        TelemetryCollector([url])
    assert "s3cret" not in str(caught.value)


def get_memory_info(gpu, version=None):
    total, reserved, allocated = 24 << 30, 500 << 20, 3 << 30
    free = total - reserved - allocated
    if version is None:
        return SimpleNamespace(total=total, free=free, used=reserved + allocated)
    return SimpleNamespace(total=total, free=free, used=allocated, reserved=reserved)


class NVMLError(Exception):
    pass


def raise_not_supported(*_):
    raise NVMLError("Not Supported")


@pytest.fixture
def nvml(monkeypatch):
    """GPU 1 has failed, and the driver is too old for two of the calls."""
    fake = SimpleNamespace(NVMLError=NVMLError, nvmlMemory_v2=0x02000028, calls=[])
    vars(fake).update(
        nvmlInit=lambda: fake.calls.append("init"),
        nvmlShutdown=lambda: fake.calls.append("shutdown"),
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=lambda index: raise_not_supported() if index == 1 else index,
        nvmlDeviceGetUUID=lambda gpu: f"GPU-{gpu}",
        nvmlDeviceGetName=lambda gpu: "L4",
        nvmlDeviceGetUtilizationRates=lambda gpu: SimpleNamespace(gpu=60 + gpu, memory=1),
        nvmlDeviceGetMemoryInfo=get_memory_info,
        nvmlDeviceGetPowerUsage=lambda gpu: 70_000,
        nvmlDeviceGetCurrentClocksEventReasons=raise_not_supported,
        nvmlDeviceGetCurrentClocksThrottleReasons=lambda gpu: 4 if gpu else 1,
        nvmlDeviceGetTotalEnergyConsumption=raise_not_supported,
    )
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    return fake


def test_nvml_has_priority_over_an_exporter_of_the_same_gpu(nvml):
    collector = TelemetryCollector(["127.0.0.1:1", "nvml"])
    for second in range(20):
        for status, utilisation in zip(collector.statuses, (0, 90), strict=True):
            collector.record(status, T0 + second, {GPU: {"utilisation_pct": utilisation}})
    (gpu,) = collector.summarise(T0, T0 + 20).gpus
    assert (gpu.source, gpu.summary.utilisation_pct) == ("nvml", 90)


def test_nvml(nvml):
    telemetry = asyncio.run(collect_telemetry(["nvml"]))
    suffix = "of the time, peak memory 3,072 MiB, 70 W"
    assert format_telemetry_lines(telemetry) == [
        f"gpu        local/0 (L4): utilisation 60%, throttled 0% {suffix}",
        f"gpu        local/2 (L4): utilisation 62%, throttled 100% {suffix}",
    ]
    assert (nvml.calls.count("init"), telemetry.notes) == (1, [])


def test_the_fake_has_only_what_the_real_binding_has(nvml, monkeypatch):
    monkeypatch.delitem(sys.modules, "pynvml")
    real = pytest.importorskip("pynvml")
    assert {name for name in vars(nvml) if not hasattr(real, name)} == {"calls"}


def test_nvml_without_a_driver_or_with_a_hung_one(nvml, monkeypatch):
    nvml.nvmlInit = raise_not_supported
    assert "NVML error: Not Supported" in asyncio.run(collect_telemetry(["nvml"])).notes[0]
    monkeypatch.setattr(telemetry_module, "TIMEOUT_S", 0.05)
    released = threading.Event()
    nvml.nvmlInit = released.wait
    assert "the driver does not respond" in asyncio.run(collect_telemetry(["nvml"])).notes[0]
    released.set()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(UsageError, match=r"pip install '\.\[gpu\]'"):
        TelemetryCollector(["nvml"])
