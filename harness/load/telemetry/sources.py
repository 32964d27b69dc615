"""GPU telemetry sources: their interface, the age of their readings, and local NVML."""

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

from harness.support.errors import UsageError

# Power cap, hardware slowdown, two thermal slowdowns and power brake. The idle bit is excluded.
THROTTLE_BITS = 0x04 | 0x08 | 0x20 | 0x40 | 0x80
MAX_POWER_W = 10_000
# A value above these is a sensor or unit error. A ratio may exceed 1 slightly through rounding.
_MAX_VALUES = {
    "utilisation_pct": 100.5,
    "sm_active_pct": 100.5,
    "memory_mib": 4 << 20,
    "power_w": MAX_POWER_W,
}

DCGM_REFRESH_S = 30
MAX_CACHE_AGE_S = 1.2 * DCGM_REFRESH_S

# new: collected since the previous scrape. cached: a copy of the last new page.
# stale: of unknown age, or from an exporter that has stopped collecting.
Freshness = Literal["new", "cached", "stale"]


class Device(NamedTuple):
    registry: str  # its UUID, where known
    instance: str  # under MIG
    name: str
    model: str


# By quantity: utilisation_pct, sm_active_pct, throttled_pct, memory_mib, power_w, energy_mj.
Reading = dict[str, float]


class TelemetryUnavailableError(Exception):
    """Its message quotes no URL or response, so it is safe to print."""


class TelemetrySource(Protocol):
    name: str  # never holds a secret
    may_be_stale: bool  # it may serve cached readings

    async def read(self) -> dict[Device, Reading]: ...

    async def close(self) -> None: ...


def is_in_range(quantity: str, value: float) -> bool:
    return 0 <= value <= _MAX_VALUES.get(quantity, math.inf)


def get_throttled_pct(reasons: float) -> float:
    return 100.0 * bool(int(reasons) & THROTTLE_BITS)


class RefreshDetector:
    def __init__(self) -> None:
        self._previous: Mapping[Device, Reading] | None = None
        self._unchanged_since = 0.0
        self._has_refreshed = False

    def classify(self, at: float, readings: Mapping[Device, Reading]) -> Freshness:
        previous, self._previous = self._previous, readings
        if previous is None:
            self._unchanged_since = at
            return "stale"
        if readings == previous:
            if at - self._unchanged_since < MAX_CACHE_AGE_S:
                return "cached" if self._has_refreshed else "stale"
            # A gauge can be constant, but even an idle GPU advances its energy counter.
            if any(reading.get("energy_mj") for reading in readings.values()):
                return "stale"
        self._unchanged_since, self._has_refreshed = at, True
        return "new"


_QUERIES: dict[str, Callable[[Any, Any], float]] = {
    "utilisation_pct": lambda nvml, gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "throttled_pct": lambda nvml, gpu: get_throttled_pct(_read_clock_reasons(nvml, gpu)),
    "memory_mib": lambda nvml, gpu: _get_allocated_bytes(nvml, gpu) / 2**20,
    "power_w": lambda nvml, gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
    "energy_mj": lambda nvml, gpu: nvml.nvmlDeviceGetTotalEnergyConsumption(gpu),
}


def _get_allocated_bytes(nvml: Any, gpu: object) -> float:
    """Excludes the driver's reserved memory, as DCGM does. Version 1's `used` includes it."""
    memory = nvml.nvmlDeviceGetMemoryInfo(gpu, nvml.nvmlMemory_v2)
    return float(memory.total - memory.reserved - memory.free)


def _read_clock_reasons(nvml: Any, gpu: object) -> float:
    try:
        return float(nvml.nvmlDeviceGetCurrentClocksEventReasons(gpu))
    except AttributeError, nvml.NVMLError:  # an older binding or driver has only the old name
        return float(nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu))


class NvmlSource:
    name = "nvml"
    may_be_stale = False

    def __init__(self) -> None:
        try:
            self._nvml = import_module("pynvml")
        except ImportError as error:
            raise UsageError(
                "Reading local GPUs needs the gpu extra: pip install '.[gpu]' in a checkout."
            ) from error
        self._is_initialised = False
        self._is_idle = True

    async def read(self) -> dict[Device, Reading]:
        """A call into a hung driver never returns, so it gets a thread that exit will not await."""
        if not self._is_idle:
            raise TelemetryUnavailableError("the driver does not respond")
        future: Future[dict[Device, Reading]] = Future()
        future.set_running_or_notify_cancel()
        self._is_idle = False
        future.add_done_callback(lambda _: setattr(self, "_is_idle", True))
        threading.Thread(target=self._read_into, args=(future,), daemon=True).start()
        return await asyncio.wrap_future(future)

    async def close(self) -> None:
        if self._is_initialised and self._is_idle:
            with contextlib.suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    def _read_into(self, future: Future[dict[Device, Reading]]) -> None:
        try:
            future.set_result(self._read_devices())
        except self._nvml.NVMLError as error:
            future.set_exception(TelemetryUnavailableError(f"NVML error: {error}"))
        except Exception as error:
            future.set_exception(error)

    def _read_devices(self) -> dict[Device, Reading]:
        nvml, readings = self._nvml, {}
        if not self._is_initialised:
            nvml.nvmlInit()
            self._is_initialised = True
        for index in range(nvml.nvmlDeviceGetCount()):
            with contextlib.suppress(nvml.NVMLError):  # one failed GPU must not hide the others
                gpu = nvml.nvmlDeviceGetHandleByIndex(index)
                uuid, model = nvml.nvmlDeviceGetUUID(gpu), nvml.nvmlDeviceGetName(gpu)
                readings[Device(uuid, "", f"local/{index}", model)] = self._read_device(gpu)
        if not readings:
            raise TelemetryUnavailableError("NVML found no GPU")
        return readings

    def _read_device(self, gpu: object) -> Reading:
        reading = {}
        for quantity, query in _QUERIES.items():
            with contextlib.suppress(self._nvml.NVMLError):  # not supported on this model
                reading[quantity] = float(query(self._nvml, gpu))
        return reading
