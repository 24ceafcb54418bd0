"""How busy the parts of an NVIDIA GPU are: by GPM's counters from Hopper on, and otherwise by NVML's one figure."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import pynvml

from clfreq.gpu.base import MEMORY_LAG_S, Utilisation
from clfreq.gpu.nvml import NvmlDevice

GPM_METRICS = {"busy": 1, "sm_util": 2, "dram_util": 10, "fp64_util": 11, "fp32_util": 12}  # nvmlGpmMetricId_t
SHORTEST_WINDOW_S = 0.11  # GPM wants more than 0.1 s between two samples
GPM_LAG_S = 0.13  # on an H100, a sample shows the counters as they stood 0.09 to 0.13 s earlier


class Counters:
    def __init__(self, device: NvmlDevice) -> None:
        self._device = device
        self._samples: list[Any] = []  # the earlier first; none without GPM
        self._sampled_s: float | None = None
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlGpmQueryDeviceSupport(device.handle).isSupportedDevice:
                self._samples = [pynvml.nvmlGpmSampleAlloc() for _ in range(2)]

    def read(self) -> Utilisation | None:
        try:
            if self._samples:
                return self._since_last_sample()
        except pynvml.NVMLError:  # a profiler may have taken the counters
            self._samples = []
        rates = self._device.query("GetUtilizationRates")
        return rates and Utilisation(MEMORY_LAG_S, rates.gpu / 100, {"memory_util": rates.memory / 100})

    def _since_last_sample(self) -> Utilisation | None:
        before_s, now_s = self._sampled_s, time.monotonic()
        if before_s is not None and now_s - before_s < SHORTEST_WINDOW_S:
            return None
        self._samples.reverse()
        pynvml.nvmlGpmSampleGet(self._device.handle, self._samples[1])
        self._sampled_s = time.monotonic()
        if before_s is None:
            return None
        request = pynvml.c_nvmlGpmMetricsGet_t()
        request.version, request.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(GPM_METRICS)
        request.sample1, request.sample2 = self._samples
        for place, number in enumerate(GPM_METRICS.values()):
            request.metrics[place].metricId = number
        pynvml.nvmlGpmMetricsGet(request)
        metrics = zip(GPM_METRICS, request.metrics, strict=False)
        shares = {name: min(one.value / 100, 1.0) for name, one in metrics if not one.nvmlReturn and one.value >= 0}
        busy = shares.pop("busy", shares.get("sm_util", 0.0))
        return Utilisation(self._sampled_s - before_s, busy, shares, GPM_LAG_S)
