"""clfreq.install() and its kin, in real pyopencl programs."""

import json
import subprocess
import sys

import pytest
from support import by_name, eventually, helpers, program, run, simulate

import clfreq

STOCK = 1410
INSTALL = "import clfreq, json; clfreq.install(policy='energy')"
REPORT = "\nprint(json.dumps(clfreq.report().to_dict()))\n"


def govern(folder, body, before=INSTALL, **variables):
    """Runs a program that ends by printing its report, and returns its earlier lines and that report."""
    from textwrap import dedent

    done = run(program(folder, dedent(body) + REPORT, before), **variables)
    *lines, report = done.stdout.splitlines()
    assert done.stderr == ""
    return [json.loads(line) for line in lines], json.loads(report)


def test_each_kernel_on_a_deep_queue_runs_at_its_own_clocks(tmp_path, gpu):
    body = """
        for i in range(20):
            launch("spin" if i % 2 else "stream", i, steps=4000, size=None if i % 2 == 0 else 1 << 13)
        print(clocks_seen(20))
    """
    (seen,), report = govern(tmp_path, body, CLFREQ_SWITCH="launch", CLFREQ_MAX_SLOWDOWN="20%")
    stream, spin = (by_name(report)[name]["choice"]["core_mhz"] for name in ("stream", "spin"))
    assert stream < spin <= STOCK
    assert seen == [stream, spin] * 10
    assert [call.name for call in gpu.calls()][:2] == ["SetGpuLockedClocks", "ResetGpuLockedClocks"]
    assert report["switches"] == len(gpu.calls())
    assert [(g["simulated"], g["controlled"], g["energy_j"] > 0) for g in report["gpus"]] == [(True, True, True)]


def test_a_gated_launch_waits_for_a_clock_that_settles_slowly(tmp_path, gpu):
    gpu.settles_s = 0.05
    body = "launch('spin', 0); launch('spin', 1); print(clocks_seen(2))"
    assert govern(tmp_path, body, CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900")[0] == [[900, 900]]


def test_user_events_and_waits_that_hold_the_interpreter_do_not_deadlock(tmp_path, gpu):
    body = """
        later = cl.UserEvent(ctx)
        launch("spin", 0, wait_for=[later])
        launch("spin", 1)
        time.sleep(0.3)
        from clfreq.gpu.simulated import SimulatedGpu
        print(SimulatedGpu.from_buffer_copy(open(os.environ["SIMULATION_FILE"], "rb").read()).log_count)
        later.set_status(cl.command_execution_status.COMPLETE)
        found = np.zeros(4096, np.int32)
        cl.enqueue_copy(queue, found, seen, is_blocking=False)  # dropping this event waits with the lock held
        print(found[:2].tolist())
    """
    assert govern(tmp_path, body, CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900,1593")[0] == [0, [900, 900]]


def test_install_after_import_and_build_then_uninstall(tmp_path, gpu):
    body = """
        launch("spin", 0).wait()
        clfreq.install(" Energy ")
        clfreq.install("energy")
        launch("spin", 1).wait()
        clfreq.uninstall()
        print(int(clock[0]))
        launch("spin", 2).wait()
        clfreq.uninstall()
        print(clocks_seen(3))
    """
    lines, report = govern(tmp_path, body, "import clfreq, json", CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900")
    assert lines == [STOCK, [STOCK, 900, STOCK]]
    assert [(k["name"], k["launches"], k["analysed"]) for k in report["kernels"]] == [("spin", 1, True)]


def test_managed_blocks_nest_and_survive_an_exception(tmp_path, gpu):
    body = """
        with clfreq.managed(policy="energy"):
            launch("stream", 0).wait()
            try:
                with clfreq.managed(policy="energy", max_slowdown=0):
                    launch("stream", 1).wait()
                    raise KeyError
            except KeyError:
                launch("stream", 2).wait()
            with clfreq.managed(mode="off"):
                launch("stream", 3).wait()
        launch("stream", 4).wait()
        print(clocks_seen(5))
    """
    ((outer, capped, again, off, after),), report = govern(
        tmp_path, body, "import clfreq, json", CLFREQ_SWITCH="launch"
    )
    assert outer == again < capped
    assert off == after == STOCK
    assert [kernel["launches"] for kernel in report["kernels"]] == [3]


def test_observe_in_the_environment_wins_over_code(tmp_path, gpu):
    before = "import clfreq, json; clfreq.install('energy', mode='control')"
    _, report = govern(tmp_path, "launch('stream').wait()", before, CLFREQ_MODE="observe", CLFREQ_SWITCH="launch")
    assert gpu.calls() == []
    assert (report["mode"], report["gpus"][0]["controlled"]) == ("observe", False)
    assert report["kernels"][0]["choice"]["core_mhz"] < STOCK


def test_the_variable_alone_governs_a_program(tmp_path, gpu):
    command = program(tmp_path, "launch('stream'); print(clocks_seen(1)[0])")
    done = run(command, CLFREQ_POLICY="energy", CLFREQ_SWITCH="launch", CLFREQ_REPORT=str(tmp_path / "r.json"))
    assert int(done.stdout) == json.loads((tmp_path / "r.json").read_text())["kernels"][0]["choice"]["core_mhz"] < STOCK


def test_stock_is_the_clock_that_the_busy_gpu_reaches(tmp_path, gpu):
    gpu.cap_mhz = 1200
    _, report = govern(tmp_path, "launch('stream').wait()", CLFREQ_SWITCH="launch", CLFREQ_MAX_SLOWDOWN="3%")
    assert report["kernels"][0]["stock"]["core_mhz"] == 1200
    assert all(call.second <= 1200 for call in gpu.calls())


def test_every_way_to_build_and_launch_is_seen(tmp_path, gpu):
    body = """
        import pyopencl.array as cla, pyopencl.characterize
        from pyopencl.elementwise import ElementwiseKernel
        from pyopencl.scan import InclusiveScanKernel
        a = cla.arange(queue, 64, dtype=np.int32)
        ElementwiseKernel(ctx, "int *a", "a[i] *= 2", "doubled")(a)
        InclusiveScanKernel(ctx, np.int32, "a + b", neutral="0")(a)
        print(int(cla.max(a + 1).get()))

        header = cl.Program(ctx, "#define OP sin")
        helper = cl.Program(ctx, '#include "op.h"\\nfloat f(float x) { return OP(x); }')
        helper.compile(headers=[("op.h", header)])
        main = cl.Program(ctx, "float f(float); kernel void linked(global float *a) { a[0] = f(a[1]); }").compile()
        kernel = cl.link_program(ctx, [helper, main]).linked
        kernel.set_args(data)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), None)

        pyopencl.characterize.has_src_build_cache = lambda device: False  # as on a driver with no cache of its own
        clfreq.uninstall()
        source = "kernel void cached(global float *a) { a[0] = OP(a[1]); }"
        cl.Program(ctx, source).build("-DOP=cos", cache_dir=os.environ["BINARIES"])
        clfreq.install()
        for options in ("-DOP=cos", "-DOP=", "-DOP="):
            cl.Program(ctx, source).build(options, cache_dir=os.environ["BINARIES"]).cached(queue, (1,), None, data)
        queue.finish()
    """
    lines, report = govern(tmp_path, body, BINARIES=str(tmp_path / "binaries"), PYTHONWARNINGS="ignore")
    assert lines == [63 * 64 + 1]
    assert all(kernel["analysed"] for kernel in report["kernels"])
    names = " ".join(by_name(report))
    assert all(part in names for part in ("arange", "doubled", "scan", "reduce", "axpb"))
    assert by_name(report)["linked"]["features"]["sf"] == pytest.approx(1 / 3)
    cached = [(k["launches"], k["features"]["sf"] > 0) for k in report["kernels"] if k["name"] == "cached"]
    assert cached == [(1, True), (2, False)]


def test_threads_queues_and_gpus(tmp_path, monkeypatch):
    gpus = simulate(monkeypatch, "a100-sxm4-80gb,t4,a10g")
    body = """
        import threading
        both = cl.Context(cl.get_platforms()[0].get_devices()[:2])
        built = cl.Program(both, "kernel void k(global int *a) { a[0]++; }").build()
        totals = []
        def work(device, kernel):
            own, total = cl.CommandQueue(both, device), np.zeros(1, np.int32)
            count = cl.Buffer(both, flags.COPY_HOST_PTR, hostbuf=total)
            for _ in range(10):
                kernel(own, (1,), None, count)
            cl.enqueue_copy(own, total, count)
            totals.append(int(total[0]))
        threads = [threading.Thread(target=work, args=(d, cl.Kernel(built, "k"))) for d in both.devices * 2]
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
        print(totals)
    """
    lines, report = govern(tmp_path, body, POCL_DEVICES="pthread pthread", CLFREQ_SWITCH="launch", CLFREQ_CLOCKS="900")
    assert lines == [[10] * 4]
    assert [kernel["launches"] for kernel in report["kernels"]] == [40]
    assert [(bool(gpu.calls()), gpu.lock_high_mhz) for gpu in gpus] == [(True, 0), (True, 0), (False, 0)]


def test_only_the_named_gpu_is_touched(tmp_path, monkeypatch):
    first, second = simulate(monkeypatch, "t4,gtx-titan-x")
    found = second.settings()
    variables = {"CLFREQ_GPU": second.uuid.decode().upper(), "CLFREQ_SWITCH": "launch", "CLFREQ_CLOCKS": "785,810"}
    govern(tmp_path, "launch('spin').wait()", **variables)
    assert first.calls() == []
    assert ("SetApplicationsClocks", 810, 785) in [call[:3] for call in second.calls()]
    assert second.settings() == found


def test_auto_does_not_switch_around_short_kernels(tmp_path, gpu):
    body = """
        until = time.monotonic() + 3
        while time.monotonic() < until:
            launch("stream", size=4096)
            launch("spin", size=16).wait()
    """
    _, report = govern(tmp_path, body)
    assert sum(kernel["launches"] for kernel in report["kernels"]) > 20 * max(len(gpu.calls()), 10)
    assert len(gpu.calls()) < 30


def test_an_idle_job_gives_the_clocks_back(tmp_path, gpu):
    body = """
        for wanted in (900, 1410):
            while clock[0] != wanted:
                launch("spin").wait() if wanted == 900 else time.sleep(0.01)
            print(wanted)
    """
    assert govern(tmp_path, body, CLFREQ_CLOCKS="900")[0] == [900, STOCK]


def test_the_applications_process_stays_as_it_was(tmp_path, gpu):
    body = """
        import signal, threading
        launch("spin").wait()
        print(json.dumps(list({"llvmlite", "pynvml", "cffi", "rich", "bs4", "clfreq.model"} & set(sys.modules))))
        print(threading.active_count())
        print(int(signal.getsignal(signal.SIGTERM) == signal.SIG_DFL))
        try:
            os.wait()
        except ChildProcessError:
            print(0)
    """
    assert govern(tmp_path, body, CLFREQ_SWITCH="launch")[0] == [[], 1, 1, 0]


def test_a_wrong_argument_is_a_value_error():
    with pytest.raises(ValueError, match=r"fastest.*greenest.*balanced.*edp.*ed2p"):
        clfreq.install(policy="turbo")
    for wrong in (-0.1, 5, "fast", float("nan")):
        with pytest.raises(ValueError, match="max_slowdown"):
            clfreq.install(max_slowdown=wrong)
    with pytest.raises(ValueError, match="control, observe or off"):
        clfreq.install(mode="watch")


def test_a_report_before_any_install_is_empty():
    code = "import clfreq, sys; print(clfreq.report().to_dict()['kernels'], 'numpy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] False\n"


def test_blocks_may_end_out_of_order_and_observing_gives_the_clocks_back(tmp_path, gpu):
    body = """
        first, second = clfreq.managed(), clfreq.managed()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        while clock[0] != 900:
            launch("spin").wait()
        with clfreq.managed(mode="observe"):
            print(int(clock[0]))
        second.__exit__(None, None, None)
        launch("stream").wait()
    """
    lines, report = govern(tmp_path, body, "import clfreq, json", CLFREQ_CLOCKS="900")
    assert (lines, list(by_name(report))) == ([STOCK], ["spin"])


def test_forked_workers_share_a_report_in_the_folder_that_the_job_began_in(tmp_path, gpu):
    before = """
        import multiprocessing, os
        both = multiprocessing.Barrier(2)
        os.chdir("/")
        if os.fork() and os.fork():
            os.wait(), os.wait(), os._exit(0)
    """
    run(
        program(tmp_path, "launch('spin').wait(); both.wait(); os._exit(0)", before),
        cwd=tmp_path,
        CLFREQ_POLICY="energy",
        CLFREQ_REPORT="r.json",
    )
    eventually(lambda: not helpers("governor"))
    assert json.loads((tmp_path / "r.json").read_text())["kernels"][0]["launches"] == 2
