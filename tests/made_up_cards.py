"""Cards as plain files, which show one moment and take any write. benchmarks/cards has ones that behave."""

RANGE = "OD_SCLK:\n0: 500Mhz\n1: 2400Mhz\nOD_MCLK:\n0: 97Mhz\n1: 1100MHz\nOD_RANGE:\nSCLK:  500Mhz  3000Mhz\n\0\0"
_AMD = {
    "device/uevent": "DRIVER=amdgpu\nPCI_ID=1002:7AAA\nPCI_SLOT_NAME=0000:03:00.0\n",
    "device/power_dpm_force_performance_level": "auto\n",
    "device/pp_dpm_sclk": "S: 30Mhz *\n0: 500Mhz\n1: 2400Mhz\n",
    "device/pp_dpm_mclk": "0: 97Mhz *\n1: 1100Mhz\n",
    "device/gpu_busy_percent": "40\n",
    "device/hwmon/hwmon4/freq1_input": "1234000000\n",
    "device/hwmon/hwmon4/freq2_input": "1100000000\n",
    "device/hwmon/hwmon4/power1_average": "88000000\n",
}
_I915 = {"max": 2000, "boost": 2200, "min": 400, "act": 900, "RPn": 300, "RP0": 2200}
_XE = {"max": 2600, "min": 1000, "act": 0, "rpn": 400, "rp0": 2600}
CARDS = {
    "range": {**_AMD, "device/pp_od_clk_voltage": RANGE},
    "levels": {**_AMD, "device/pp_dpm_sclk": "0: 300Mhz\n1: 700Mhz *\n2: 1000Mhz\n3: 1150Mhz\n4: 1250Mhz\n"},
    "no overdrive": _AMD,
    "i915": {
        "device/uevent": "DRIVER=i915\nPCI_ID=8086:5AAA\nPCI_SLOT_NAME=0001:0B:00.0\n",
        **{f"gt_{name}_freq_mhz": f"{mhz}\n" for name, mhz in _I915.items()},
    },
    "xe": {
        "device/uevent": "DRIVER=xe\nPCI_ID=8086:EAAA\nPCI_SLOT_NAME=0000:09:00.0\n",
        "device/hwmon/hwmon1/energy1_input": "5000000\n",
        **{f"device/tile0/gt0/freq0/{name}_freq": f"{mhz}\n" for name, mhz in _XE.items()},
    },
}


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make(monkeypatch, folder, *kinds):
    """Makes every process that the test starts use these cards, and returns their folders."""
    monkeypatch.setenv("CLFREQ_SYSFS", str(folder / "drm"))
    monkeypatch.delenv("CLFREQ_MODE", raising=False)
    cards = [folder / f"drm/card{number}" for number in range(len(kinds))]
    for card, kind in zip(cards, kinds, strict=True):
        lay_out(card, CARDS[kind])
    return cards


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
