"""Reads GPUs from a Prometheus endpoint, such as the DCGM exporter's."""

import asyncio
import base64
import math
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote_to_bytes, urlsplit

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from harness.load.telemetry.sources import (
    Device,
    Reading,
    TelemetryUnavailableError,
    get_throttled_pct,
)
from harness.support.errors import UsageError, format_suggestion
from harness.support.redaction import escape_control_characters

MAX_BYTES = 8 << 20
MAX_SAMPLES = 5000  # of the metrics in `MetricNames`

# For each quantity, the metrics that give it, best first, with the factor to the quantity's unit.
MetricNames = Mapping[str, Mapping[str, float]]
# Version 4.9 of the exporter changed most names, and some units.
DCGM: MetricNames = {
    "utilisation_pct": {
        "DCGM_FI_DEV_GPU_UTIL": 1,
        "DCGM_FI_DEV_GPU_UTIL_RATIO": 100,
        # MIG instances have only these.
        "DCGM_FI_PROF_GR_ENGINE_ACTIVE": 100,
        "DCGM_FI_PROF_GR_ENGINE_UTIL_RATIO": 100,
    },
    "sm_active_pct": {"DCGM_FI_PROF_SM_ACTIVE": 100, "DCGM_FI_PROF_SM_UTIL_RATIO": 100},
    "throttle_reasons": {
        "DCGM_FI_DEV_CLOCKS_EVENT_REASONS": 1,
        "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS": 1,
    },
    "memory_mib": {"DCGM_FI_DEV_FB_USED": 1, "DCGM_FI_DEV_FB_USED_BYTES": 2**-20},
    "power_w": {"DCGM_FI_DEV_POWER_USAGE": 1, "DCGM_FI_DEV_BOARD_POWER_WATTS": 1},
    "energy_mj": {
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 1,
        "DCGM_FI_DEV_GPU_ENERGY_JOULES_TOTAL": 1000,
    },
}
_OVERRIDE = re.compile(r"(\w+)=([a-zA-Z_:][\w:]*)(?:([*/])(\d*\.?\d+(?:e-?\d\d?)?))?")


def resolve_metric_names(overrides: Iterable[str]) -> MetricNames:
    names = dict(DCGM)
    for override in overrides:
        match = _OVERRIDE.fullmatch(override.replace(" ", ""))
        if not match or not (factor := float(match[4] or 1)):
            raise UsageError(
                f"'{override}' does not name a metric. Write QUANTITY=METRIC, with *FACTOR or "
                "/DIVISOR to convert its unit, as in memory_mib=gpu_memory_used_bytes/1048576."
            )
        if match[1] not in DCGM:
            raise UsageError(
                f"'{match[1]}' is not a GPU quantity. {format_suggestion(match[1], DCGM)}"
            )
        names[match[1]] = {match[2]: 1 / factor if match[3] == "/" else factor}
    return names


class PrometheusSource:
    may_be_stale = True

    def __init__(self, url: str, names: MetricNames) -> None:
        try:
            parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
            # An unescaped / ? or # in a password would leave part of it looking like the host.
            is_valid = "@" not in parts.path + parts.query + parts.fragment and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.scheme not in ("http", "https") or not parts.hostname:
            raise UsageError(
                "A --metrics value is neither 'nvml' nor a URL such as http://host:9400/metrics. "
                "Percent-encode any / ? # or @ in a password or query."
            )
        credentials, _, self.name = parts.netloc.rpartition("@")
        self._url = parts._replace(netloc=self.name, path=parts.path or "/metrics").geturl()
        self._headers = {"Accept": "text/plain"}
        if credentials:
            user_and_password = unquote_to_bytes(credentials + ":" * (":" not in credentials))
            self._headers["Authorization"] = f"Basic {base64.b64encode(user_and_password).decode()}"
        self._names = names
        self._session: aiohttp.ClientSession | None = None

    async def read(self) -> dict[Device, Reading]:
        page = await self._fetch()
        return await asyncio.to_thread(parse_metrics, page, self._names, self.name)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _fetch(self) -> str:
        self._session = self._session or aiohttp.ClientSession(headers=self._headers)
        body = bytearray()
        # aiohttp's own messages quote the URL, whose query may hold a token.
        try:
            async with self._session.get(self._url, allow_redirects=False) as response:
                if response.status != 200:
                    raise TelemetryUnavailableError(f"HTTP status {response.status}")
                async for block in response.content.iter_chunked(1 << 16):
                    body += block
                    if len(body) > MAX_BYTES:
                        raise TelemetryUnavailableError(
                            f"the page is larger than {MAX_BYTES >> 20} MB"
                        )
        except aiohttp.ClientSSLError:
            raise TelemetryUnavailableError(
                "TLS failed; SSL_CERT_FILE can name a private CA"
            ) from None
        except aiohttp.ClientConnectorError:
            raise TelemetryUnavailableError("cannot connect") from None
        except aiohttp.ClientError:
            raise TelemetryUnavailableError("the response is truncated, or is not HTTP") from None
        return body.decode(errors="replace")


def parse_metrics(page: str, names: MetricNames, source: str) -> dict[Device, Reading]:
    metric_names = tuple(metric for metrics in names.values() for metric in metrics)
    # TYPE lines are dropped too: with them, the parser adds "_total" to a counter's name.
    lines = [line.strip() for line in page.split("\n") if line.startswith(metric_names)]
    if len(lines) > MAX_SAMPLES:
        raise TelemetryUnavailableError(f"the page has more than {MAX_SAMPLES} GPU samples")
    samples_by_device: dict[Device, dict[str, list[Sample]]] = {}
    try:
        for family in text_string_to_metric_families("\n".join(lines)):
            for sample in family.samples:
                if sample.name in metric_names and _is_reading(sample.value):
                    device = _parse_device(sample.labels, source)
                    samples_by_device.setdefault(device, {}).setdefault(sample.name, []).append(
                        sample
                    )
    except ValueError, IndexError:
        raise TelemetryUnavailableError("the page is not in Prometheus's text format") from None
    if not samples_by_device:
        raise TelemetryUnavailableError(f"the page has no GPU metrics, such as {metric_names[0]}")
    return {device: _build_reading(samples, names) for device, samples in samples_by_device.items()}


def _is_reading(value: float) -> bool:
    """DCGM marks a missing value with a number just under 2^31, at 2^47 or near 2^63."""
    return math.isfinite(value) and 0 <= value < 2**47 and not 2**31 - 16 <= value < 2**31


def _parse_device(labels: Mapping[str, str], source: str) -> Device:
    def get_label(*keys: str) -> str:
        return escape_control_characters(
            next((labels[key] for key in keys if labels.get(key)), "")[:80]
        )

    uuid, instance = get_label("UUID", "uuid", "gpu_uuid"), get_label("GPU_I_ID")
    index = get_label("gpu", "index", "minor_number", "device") or uuid[:12] or "0"
    host = get_label("Hostname", "hostname") or source
    name = f"{host}/{index}" + (f" MIG {instance}" if instance else "")
    model = f"{get_label('modelName', 'name')} {get_label('GPU_I_PROFILE')}".strip()
    return Device(uuid or f"{source}/{host}/{index}", instance, name, model)


def _select_device_value(samples: Iterable[Sample]) -> float:
    """A sample for one pod, job or process has more labels than the device's own sample.

    Among samples with equally many labels, the highest value is closest to the device's.
    """
    return max((-sum(map(bool, sample.labels.values())), sample.value) for sample in samples)[1]


def _build_reading(samples: Mapping[str, list[Sample]], names: MetricNames) -> Reading:
    reading: Reading = {}
    for quantity, metrics in names.items():
        for metric, factor in metrics.items():
            if metric in samples:
                reading.setdefault(quantity, _select_device_value(samples[metric]) * factor)
    if "throttle_reasons" in reading:
        reading["throttled_pct"] = get_throttled_pct(reading.pop("throttle_reasons"))
    return reading
