"""NVML's binding, both ways, on the simulated library."""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, eventually, run, simulate

from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError
from clfreq.gpu import Capabilities, Device, ErrorKind, GpuError, catalog, identify, match, open_gpus
from clfreq.gpu.nvml_calls import FastCalls, PlainCalls
from clfreq.gpu.simulated import LIBRARY
from clfreq.keeper.control import ClockControl
from clfreq.keeper.journal import Journal
from clfreq.keeper.site import SiteRules
from clfreq.keeper.state_folder import StateFolder

OPTIONAL = """GetName GetPciInfo_v3 GetMinorNumber GetArchitecture GetMigMode GetEnforcedPowerLimit GetClockInfo
GetSupportedMemoryClocks GetSupportedGraphicsClocks GetMaxClockInfo GetApplicationsClock GetDefaultApplicationsClock
GetAutoBoostedClocksEnabled SetAutoBoostedClocksEnabled GetPowerUsage GetTotalEnergyConsumption GetFieldValues
GetComputeRunningProcesses_v3 GetProcessUtilization GetUtilizationRates SetMemoryLockedClocks SetGpuLockedClocks
SetApplicationsClocks GetAPIRestriction GetGraphicsRunningProcesses_v3""".split()
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(params=["cffi", "pynvml"])
def pair(request, monkeypatch):
    """A simulated A10G, and the same through NVML."""
    (simulated,) = simulate(monkeypatch, "a10g")
    if request.param == "cffi":
        pytest.importorskip("clfreq.gpu._fast")
    else:
        monkeypatch.setitem(sys.modules, "clfreq.gpu._fast", None)
    (gpu,) = open_gpus()
    assert isinstance(gpu.nvml.calls, FastCalls if request.param == "cffi" else PlainCalls)
    return simulated, gpu


def test_every_known_gpu_lists_its_own_clocks(monkeypatch):
    for first in range(0, len(catalog.names()), 8):
        names = catalog.names()[first : first + 8]
        simulate(monkeypatch, ",".join(names))
        for name, gpu in zip(names, open_gpus(), strict=True):
            known = catalog.named(name)
            assert (gpu.name, gpu.table.pairs, gpu.table.architecture) == (known.name, known.pairs, known.architecture)


def test_setters_reach_the_gpu(pair):
    simulated, gpu = pair
    gpu.nvml.lock_core(300, 405)
    gpu.nvml.lock_memory(405)
    assert gpu.sample()[:2] == (405, 405) and simulated.settings()[:3] == (300, 405, 405)
    gpu.nvml.unlock_core()
    gpu.nvml.unlock_memory()
    assert gpu.sample()[:2] == (1710, 6251)
    gpu.nvml.set_application_clocks(Clocks(900, 6251))
    assert gpu.nvml.application_clocks() == (900, 6251) and gpu.nvml.default_application_clocks() == (1710, 6251)


@pytest.mark.parametrize(
    ("status", "kind"), [(2, "invalid"), (3, "unsupported"), (4, "permission"), (26, "unsupported"), (999, "failed")]
)
def test_errors_are_translated(pair, status, kind):
    simulated, gpu = pair
    simulated.refuse("SetGpuLockedClocks", status=status)
    with pytest.raises(GpuError) as raised:
        gpu.nvml.lock_core(900, 900)
    assert raised.value.kind is ErrorKind(kind)


def test_a_lost_gpu_says_so(pair):
    simulated, gpu = pair
    simulated.lost = 1
    for call in (gpu.sample, gpu.energy_j, gpu.nvml.unlock_core, gpu.computing_pids, open_gpus):
        with pytest.raises(GpuError, match="lost"):
            call()


def test_a_lost_gpu_hides_no_other(monkeypatch):
    simulate(monkeypatch, "t4,a10g")[0].lost = 1
    assert [gpu.name for gpu in open_gpus()] == ["NVIDIA A10G"]


def test_success_does_not_mean_that_the_clock_is_reached(pair):
    simulated, gpu = pair
    simulated.cap_mhz = 1200
    gpu.nvml.lock_core(1500, 1500)
    assert gpu.sample().core_mhz == 1200
    simulated.settles_s = 1000
    gpu.nvml.lock_core(900, 900)
    assert gpu.sample().core_mhz == 1200
    simulated.settles_at_s = 0
    assert gpu.sample().core_mhz == 900


def test_energy_moves_in_steps_and_power_has_a_fallback(pair):
    simulated, gpu = pair
    simulated.draw_w = 100
    first = eventually(gpu.energy_j)
    steps = (eventually(lambda: gpu.energy_j() - first)) / 10  # 100 W for 100 ms
    assert steps == pytest.approx(round(steps), abs=0.01) and gpu.sample().power_w == 100
    simulated.refuse("GetFieldValues")
    assert gpu.sample().power_w == 100
    simulated.refuse("GetPowerUsage", "GetClockInfo", "GetTotalEnergyConsumption")
    assert gpu.sample() == (None, None, None) and gpu.energy_j() is None


def test_memory_utilisation_is_a_fraction(pair):
    simulated, gpu = pair
    assert gpu.memory_utilisation() == 0
    simulated.memory_utilisation_percent = 37
    assert gpu.memory_utilisation() == 0.37
    simulated.refuse("GetUtilizationRates")
    assert gpu.memory_utilisation() is None


@pytest.mark.parametrize(
    ("found", "ceiling"), [((1710, 6251), None), ((900, 6251), (900, 6251)), ((405, 405), (405, 405))]
)
def test_capabilities_are_read_when_first_asked_for(pair, found, ceiling):
    simulated, gpu = pair
    simulated.application_core_mhz, simulated.application_mem_mhz = found
    assert gpu.capabilities == Capabilities(gpu.table, False, ceiling, found[0])
    simulated.refuse("GetApplicationsClock")
    assert gpu.capabilities.default_core_mhz == found[0]
    unknown = open_gpus()[0].capabilities
    assert unknown.ceiling is None and unknown.default_core_mhz is None


def test_a_setter_blocks(pair):
    began = time.monotonic()
    pair[1].nvml.lock_core(900, 900)
    assert pair[0].calls()[0].time_s >= began and pair[0].settles_at_s - began >= pair[0].blocks_s


def test_an_idle_context_is_not_computing(pair):
    simulated, gpu = pair
    assert gpu.computing_pids() == []
    simulated.add_process(11, 0)
    simulated.add_process(12, 40)
    assert gpu.computing_pids() == [12]
    simulated.refuse("GetProcessUtilization")
    assert gpu.computing_pids() == [11, 12]
    simulated.processes[1][1] = 0
    assert gpu.computing_pids() == []


def test_a_graphics_process_counts_once_it_does_more_than_a_desktop(pair):
    simulated, gpu = pair
    simulated.add_process(11, 3, is_graphics=True)
    simulated.add_process(12, 60, is_graphics=True)
    assert gpu.computing_pids() == [12]
    simulated.refuse("GetProcessUtilization")
    assert gpu.computing_pids() == []


def test_instant_power_goes_before_the_average(pair):
    simulated, gpu = pair
    before_w = gpu.sample().power_w
    simulated.average_over_s, simulated.draw_w = 1000, 100
    assert gpu.sample().power_w == 100
    simulated.refuse("GetFieldValues")
    assert gpu.sample().power_w == pytest.approx(before_w, rel=0.05)


def test_a_device_file_goes_by_the_minor_number(monkeypatch):
    for simulated in simulate(monkeypatch, "t4,a10g"):
        simulated.minor_shift = 1
    assert [gpu.device_file.name for gpu in open_gpus()] == ["nvidia1", "nvidia0"]


def test_calls_can_queue_across_gpus(monkeypatch):
    (slow, _), (first, second) = simulate(monkeypatch, "t4,a10g"), open_gpus()
    slow.queues_calls, slow.blocks_s = 1, 0.2
    with ThreadPoolExecutor() as pool:
        pool.submit(first.nvml.lock_core, 900, 900)
        eventually(slow.calls)
        second.sample()
        assert slow.lock_high_mhz == 900


def by_path(monkeypatch, tmp_path, missing=()):
    """The simulated library as any other library would be named, less these calls."""
    (simulated,) = simulate(monkeypatch, "a10g")
    content = LIBRARY.read_bytes()
    for call in missing:
        assert f"nvmlDevice{call}\0".encode() in content
        content = content.replace(f"nvmlDevice{call}\0".encode(), f"goneDevice{call}\0".encode())
    (tmp_path / "libother.so").write_bytes(content)
    monkeypatch.setenv("_CLFREQ_SIMULATION", os.environ["SIMULATION_FILE"])
    monkeypatch.setenv("CLFREQ_NVML", str(tmp_path / "libother.so"))
    return simulated


@pytest.mark.parametrize("how", ["missing", "unsupported"])
@pytest.mark.parametrize("call", OPTIONAL)
def test_a_library_works_without_any_optional_call(monkeypatch, tmp_path, call, how):
    simulated = by_path(monkeypatch, tmp_path, [call] if how == "missing" else [])
    if how == "unsupported":
        simulated.refuse(call)
    simulated.add_process(1, 50)
    found, (gpu,) = simulated.settings(), open_gpus()
    assert not gpu.simulated and not gpu.is_partitioned() and gpu.sample().power_w
    assert gpu.computing_pids() == ([] if "ComputeRunning" in call else [1])
    assert (gpu.energy_j() is None) == ("Energy" in call)
    control = ClockControl(gpu, Journal(folder := StateFolder.open()), SiteRules())
    control.apply(gpu.table.nearest(900), auto_boost=False)
    assert (simulated.core_mhz, simulated.mem_mhz) == (900, 6251)
    control.apply(gpu.table.pairs[0])
    assert (simulated.core_mhz, simulated.mem_mhz) == control.clocks
    assert (control.clocks.mem_mhz == 405) == ("Supported" not in call and "MemoryLocked" not in call)
    control.restore()
    folder.close()
    assert simulated.settings() == found


def test_a_library_with_next_to_nothing_serves_a_lease(monkeypatch, tmp_path):
    simulated = by_path(monkeypatch, tmp_path, set(OPTIONAL) - {"GetMaxClockInfo", "SetGpuLockedClocks"})
    script = "from clfreq.keeper.client import *; from clfreq.gpu import *; (g,) = open_gpus(); k = KeeperClient(); "
    run([sys.executable, "-c", script + "k.lease(g, g.table.nearest(900)); k.close()"])
    assert [call[:3] for call in simulated.calls()] == [
        ("SetGpuLockedClocks", 900, 900),
        ("ResetGpuLockedClocks", 0, 0),
    ]


@pytest.mark.parametrize(
    ("library", "cause"), [("/none.so", "cannot load NVML"), ("libm.so.6", "not in this library"), ("sim:x", "unknown")]
)
def test_a_wrong_library_gets_one_line(monkeypatch, library, cause):
    monkeypatch.setenv("CLFREQ_NVML", library)
    with pytest.raises(ControlError, match=cause):
        open_gpus()


def test_a_device_is_matched_by_uuid_then_address_and_never_by_index(monkeypatch):
    simulate(monkeypatch, "t4,a10g")
    gpus = open_gpus()
    gpus[0].simulated = False
    digits = gpus[1].uuid[4:].replace("-", "")
    assert match(Device("", digits, gpus[0].pci), gpus) == (gpus[1], "uuid")
    assert match(Device("", "0" * 32, "0000:11:00"), gpus) == (gpus[1], "pci")
    assert match(Device("", digits), gpus, gpus[0].uuid.upper()) == (gpus[0], "CLFREQ_GPU")
    with pytest.raises(ControlError, match="no GPU"):
        match(Device("CPU"), gpus)


@pytest.mark.parametrize(
    ("extensions", "uuid", "pci"),
    [
        ("cl_khr_device_uuid cl_khr_pci_bus_info", "000102030405060708090a0b0c0d0e0f", "0001:3b:02"),
        ("cl_nv_device_attribute_query", None, "0000:af:03"),
        ("cl_khr_fp64", None, None),
    ],
)
def test_an_opencl_device_is_identified(extensions, uuid, pci):
    answers = {0x102B: b"A\0", 0x1030: extensions.encode() + b"\0", 0x106A: bytes(range(16))}
    words = {0x410F: (1, 0x3B, 2, 0), 0x4008: (0xAF,), 0x4009: (3 << 3 | 1,)}
    answers |= {key: bytes((ctypes.c_uint * len(values))(*values)) for key, values in words.items()}

    class Loader:
        def clGetDeviceInfo(self, device, what, room, value, size):
            value.raw = answer = answers.get(what.value, b"")
            size._obj.value = len(answer)
            return 0 if answer and device.value == 1 << 40 else -30

    assert identify(Loader(), 1 << 40, 2) == Device("A", uuid, pci, 2)


# Ours, then NVIDIA's.
LAYOUTS = {
    "nvml_field nvmlFieldValue_t": "id fieldId, scope scopeId, type valueType, status nvmlReturn, value value",
    "pci_info nvmlPciInfo_t": "domain domain, bus bus, device device, id busId",
    "process_info nvmlProcessInfo_t": "pid pid, memory_bytes usedGpuMemory, compute_instance computeInstanceId",
    "process_sample nvmlProcessUtilizationSample_t": "pid pid, timestamp timeStamp, sm smUtil, decoder decUtil",
    "utilisation nvmlUtilization_t": "gpu gpu, memory memory",
}
ERRORS = """INVALID_ARGUMENT NOT_SUPPORTED NO_PERMISSION NOT_FOUND INSUFFICIENT_SIZE DRIVER_NOT_LOADED LIBRARY_NOT_FOUND
FUNCTION_NOT_FOUND GPU_IS_LOST UNINITIALIZED"""


def _values(tmp_path, header, expressions):
    lines = "".join(f'printf("%ld\\n", (long)({expression}));' for expression in expressions)
    (tmp_path / "probe.c").write_text(
        f'#include "{header}"\n#include <stddef.h>\n#include <stdio.h>\nint main() {{{lines}}}'
    )
    run(["cc", "-w", "-pthread", tmp_path / "probe.c", "-o", tmp_path / "probe"])
    return list(map(int, run([tmp_path / "probe"]).stdout.split()))


@needs_cc
def test_the_layouts_are_nvidias(tmp_path):
    if subprocess.run(["cc", "-E", "-"], input=b"#include <nvml.h>", capture_output=True).returncode:
        pytest.skip("needs nvml.h on CPATH, as from the package nvidia-nvml-dev")
    pairs = [(f"NVML_{name}", f"NVML_ERROR_{name}") for name in ERRORS.split()]
    pairs += [("NVML_CLOCK_GRAPHICS",) * 2, ("NVML_CLOCK_MEMORY", "NVML_CLOCK_MEM")]
    pairs += [("NVML_FIELD_POWER_INSTANT", "NVML_FI_DEV_POWER_INSTANT")]
    pairs += [("NVML_VALUE_UNSIGNED_INT", "NVML_VALUE_TYPE_UNSIGNED_INT")]
    pairs += [("NVML_ARCHITECTURE_PASCAL", "NVML_DEVICE_ARCH_PASCAL")]
    pairs += [("NVML_RESTRICTED_APPLICATION_CLOCKS", "NVML_RESTRICTED_API_SET_APPLICATION_CLOCKS")]
    for types, fields in LAYOUTS.items():
        pairs.append([f"sizeof({name})" for name in types.split()])
        for field in fields.split(","):
            pairs.append([f"offsetof({t}, {f})" for t, f in zip(types.split(), field.split(), strict=True)])
    ours, theirs = zip(*pairs, strict=True)
    assert _values(tmp_path, ROOT / "c_src/simulated_nvml.c", ours) == _values(tmp_path, "nvml.h", theirs)


@needs_cc
def test_python_mirrors_the_simulations_layout(tmp_path, gpu):
    names = [name for name, _ in gpu._fields_]
    in_c = _values(tmp_path, ROOT / "c_src/simulated_nvml.c", ["sizeof(gpu)", *(f"offsetof(gpu, {n})" for n in names)])
    assert in_c == [ctypes.sizeof(gpu), *(getattr(type(gpu), name).offset for name in names)]
    assert (ctypes.sizeof(gpu), type(gpu).draw_w.offset) == (271176, 8952)  # as a service of the first release has them
