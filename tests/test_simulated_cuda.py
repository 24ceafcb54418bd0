"""The simulated CUDA driver alone. The tap's tests are worth only as much as it is strict."""

import signal

import pytest
from support import cuda_curves, cuda_program, eventually, run, simulate_cuda, start

from clfreq.gpu import close_gpus, open_gpus

pytestmark = pytest.mark.usefixtures("cuda_gpu")


def printed(body, **variables):
    return run(cuda_program(body), **variables).stdout.split()


def numbers(body, **variables):
    return [float(word) for word in printed(body, **variables)]


def point_at(gpu, kernel, core_mhz):
    return next(point for point in cuda_curves(gpu)[kernel] if point.core_mhz == core_mhz)


@pytest.fixture
def nvml(cuda_gpu):
    """The same GPU, as the simulated NVML shows it."""
    yield open_gpus()[0]
    close_gpus()


def test_nothing_works_before_init_or_in_a_child_forked_after_it():
    body = """
        print(status("DeviceGetCount", byref(c_int())), flush=True)
        context = Context()
        if not os.fork():
            print(status("Init", 0), status("CtxSynchronize"), flush=True)
            sys.exit()
        os.wait()
        context.launch("spin")
        print(context.ran())
    """
    assert numbers(body) == [3, 3, 3, 1]


@pytest.mark.parametrize("core_mhz", [1410, 705])
def test_a_launch_takes_the_time_and_energy_of_its_curve(cuda_gpu, core_mhz):
    cuda_gpu.cap_mhz = cuda_gpu.core_mhz = core_mhz
    body = """
        context, gate = Context(), new_stream()
        context.launch("spin", 200_000, gate)
        call("StreamWaitEvent", 0, record(gate), 0)
        events = [record()]
        for kernel in "spin", "stream":
            context.launch(kernel, 1000, times=20)
            events.append(record())
        print(elapsed_ms(*events[:2]), elapsed_ms(*events[1:]))
    """
    spin, stream = point_at(cuda_gpu, "spin", core_mhz), point_at(cuda_gpu, "stream", core_mhz)
    assert numbers(body) == pytest.approx([20 * spin.time, 20 * stream.time], rel=1e-4)
    assert spin.time == pytest.approx(1410 / core_mhz, rel=1e-4)
    assert cuda_gpu.busy_j == pytest.approx(0.22 * spin.time * spin.power_w + 0.02 * stream.time * stream.power_w)


def test_a_change_of_clocks_counts_in_the_middle_of_a_launch(cuda_gpu):
    with start(cuda_program("(context := Context()).launch('spin', 1_000_000); context.ran()")) as process:
        eventually(lambda: cuda_gpu.busy_s > 0.1)
        cuda_gpu.cap_mhz = 705
        eventually(lambda: cuda_gpu.core_mhz == 705)
        latest_s = cuda_gpu.busy_s
    assert process.returncode == 0
    assert 2 - latest_s - 0.1 < cuda_gpu.busy_s < 1.9


def test_nvml_shows_what_runs_until_the_process_is_killed(cuda_gpu, nvml):
    point = point_at(cuda_gpu, "stream", 1410)
    with start(cuda_program("(context := Context()).launch('stream', 60_000_000); context.ran()")) as process:
        try:
            eventually(lambda: nvml.sample().power_w == pytest.approx(point.power_w, abs=0.01))
            eventually(lambda: nvml.memory_utilisation() == pytest.approx(point.memory_utilisation, abs=0.02))
        finally:
            process.kill()
    eventually(lambda: nvml.sample().power_w < 0.25 * point.power_w and not nvml.memory_utilisation())


def test_streams_and_processes_share_the_gpu(cuda_gpu):
    body = """
        context, gate, streams = Context(), new_stream(), [new_stream(), new_stream()]
        context.launch("spin", 200_000, gate)
        opened = record(gate)
        for stream in streams:
            call("StreamWaitEvent", stream, opened, 0)
            context.launch("spin", 10_000, stream)
        print(*[elapsed_ms(opened, end) for end in list(map(record, streams))])
    """
    assert numbers(body) == pytest.approx([20, 20], rel=1e-4)
    with start(cuda_program("(context := Context()).launch('spin', 60_000_000); context.ran()")) as other:
        try:
            eventually(lambda: any(load.pid == other.pid for load in cuda_gpu.loads))
            assert numbers(body) == pytest.approx([40, 40], rel=1e-4)
        finally:
            other.kill()


def test_the_legacy_stream_orders_the_blocking_ones_only():
    body = """
        (context := Context()).launch("spin", 60_000_000, LEGACY)
        events = [record(stream) for stream in (new_stream(0), PER_THREAD, new_stream(NON_BLOCKING))]
        print(*(status("EventQuery", event) for event in events))
        print(status("StreamQuery", 0), in_thread(lambda: status("StreamQuery_ptsz", 0)))
        (context := Context(is_primary=False)).launch("spin", 60_000_000, PER_THREAD)
        print(status("StreamQuery_ptsz", 0), status("EventQuery", record(LEGACY)))
    """
    assert numbers(body) == [600, 600, 0, 600, 0, 600, 600]


def test_a_launch_waits_for_room_in_its_queue():
    body = """
        (context := Context()).launch("spin", 300_000)
        first = record()
        context.launch("spin", 1, times=1024)
        print(status("EventQuery", first), context.ran())
    """
    assert numbers(body) == [0, 1025]


def test_events_and_functions_belong_to_their_context():
    body = """
        first, event, untimed = Context(), record(), record(flags=2)
        print(status("EventElapsedTime", byref(c_float()), event, untimed))
        function, second = first.function("spin"), Context(is_primary=False)
        print(status("EventRecord", event, 0), status("StreamWaitEvent", 0, event, 0), second.try_launch(function))
        in_thread(lambda: call("CtxDestroy_v2", second.handle))
        print(status("CtxSynchronize"), status("CtxPopCurrent_v2", None), status("CtxSynchronize"))
        print(status("CtxSetCurrent", 0), status("CtxSynchronize"))
    """
    assert numbers(body) == [400, 400, 0, 400, 709, 0, 0, 0, 201]


@pytest.mark.parametrize(
    ("kind", "use"),
    [
        ("event", "status('EventQuery', event)"),
        ("stream", "status('StreamQuery', stream)"),
        ("function", "c.try_launch(f)"),
    ],
)
def test_using_what_went_with_its_context_aborts(kind, use):
    body = f"""
        c, event, stream = Context(), record(), new_stream()
        f = c.function("spin")
        Context(is_primary=False)
        call("DevicePrimaryCtxReset_v2", 0)
        {use}
    """
    done = run(cuda_program(body), -signal.SIGABRT)
    assert done.stderr == f"simulated CUDA: a destroyed {kind} was used\n"


def test_handles_are_used_again_while_the_old_streams_work_goes_on():
    body = """
        context, stream = Context(), new_stream()
        context.launch("spin", 50_000, stream)
        call("StreamDestroy_v2", stream)
        print(new_stream() - stream, status("StreamQuery", stream), context.ran())
    """
    assert numbers(body) == [0, 0, 1]


def test_a_kernels_fault_sticks_until_its_context_is_reset():
    body = """
        context = Context()
        context.parameters = parameters(8)
        print(context.try_launch("spin"), status("CtxSynchronize"))
        print(status("StreamQuery", 0), context.try_launch("spin"))
        call("DevicePrimaryCtxReset_v2", 0)
        print(Context().ran())
    """
    assert numbers(body) == [0, 700, 700, 700, 0]


# What is done during the capture of a blocking stream, in which mode; its status; and that of ending the capture.
DURING_CAPTURE = [
    ("status('EventQuery', earlier)", "GLOBAL", 900, 901),
    ("status('EventQuery', earlier)", "THREAD_LOCAL", 900, 901),
    ("status('EventQuery', earlier)", "RELAXED", 0, 0),
    ("in_thread(lambda: status('EventQuery', earlier))", "GLOBAL", 900, 901),
    ("in_thread(lambda: status('EventQuery', earlier))", "THREAD_LOCAL", 0, 0),
    ("in_thread(lambda: in_mode(THREAD_LOCAL) or status('EventQuery', earlier))", "GLOBAL", 0, 0),
    ("in_thread(lambda: in_mode(RELAXED) or status('EventQuery', earlier))", "GLOBAL", 0, 0),
    ("in_thread(lambda: status('StreamSynchronize', other))", "GLOBAL", 900, 901),
    ("status('MemAlloc_v2', byref(c_uint64()), 8)", "GLOBAL", 900, 901),
    ("status('EventQuery', record(stream))", "RELAXED", 907, 901),
    ("status('StreamQuery', stream)", "RELAXED", 900, 901),
    ("status('CtxSynchronize')", "RELAXED", 900, 901),
    ("status('EventRecord', earlier, LEGACY)", "RELAXED", 906, 901),
    ("status('StreamIsCapturing', LEGACY, byref(c_int()))", "GLOBAL", 906, 0),
    ("status('StreamWaitEvent', stream, earlier, 0)", "RELAXED", 905, 901),
    ("context.try_launch('spin', 1, other)", "GLOBAL", 0, 0),
    ("fork() or context.try_launch('spin', 1, other)", "GLOBAL", 0, 904),
    ("fork() or context.try_launch('spin', 1, other) or join()", "GLOBAL", 0, 0),
    ("fork() or end_capture(other)[0]", "GLOBAL", 903, 901),
    ("status('StreamBeginCapture_v2', other, RELAXED) or fork()", "GLOBAL", 902, 901),
    ("in_thread(lambda: end_capture(stream)[0])", "GLOBAL", 908, 401),
]


@pytest.mark.parametrize(("action", "mode", "result", "ending"), DURING_CAPTURE)
def test_what_invalidates_a_capture(action, mode, result, ending):
    body = f"""
        context, stream, other, earlier = Context(), new_stream(0), new_stream(), record()
        in_mode = lambda mode: status("ThreadExchangeStreamCaptureMode", byref(c_int(mode)))
        fork = lambda: status("StreamWaitEvent", other, record(stream), 0)
        join = lambda: status("StreamWaitEvent", stream, record(other), 0)
        call("StreamBeginCapture_v2", stream, {mode})
        print({action}, end_capture(stream)[0])
    """
    assert numbers(body) == [result, ending]


def test_captured_launches_run_only_with_their_graph():
    body = """
        context, parent = Context(), get("GraphCreate", 0)
        child = context.capture("spin", "stream")
        for _ in range(2):
            get("GraphAddChildGraphNode", parent, None, 0, child)
        executable = get("GraphInstantiateWithFlags", parent, 0)
        print(context.ran(), status("GraphLaunch", executable, 0), context.ran())
        print(*(status("GraphExecUpdate", executable, graph, None, byref(c_int())) for graph in (parent, child)))
    """
    assert numbers(body) == [0, 0, 4, 0, 910]


def test_a_librarys_kernel_is_not_a_function_but_launches_as_one():
    body = r"""
        context = Context()
        image = b".entry k(.param .u64 a, .param .u8 b, .param .align 16 .b8 c[32]) {}"
        kernel = get("LibraryGetKernel", get("LibraryLoadData", image, None, None, 0, None, None, 0), b"k")
        print(status("FuncGetName", byref(c_void_p()), kernel), context.try_launch(kernel), context.ran())
        for index in range(4):
            offset, size = c_uint64(), c_uint64()
            print(status("FuncGetParamInfo", get("KernelGetFunction", kernel), index, byref(offset), byref(size)))
            print(offset.value, size.value)
    """
    assert numbers(body) == [400, 0, 1, *(0, 0, 8), *(0, 8, 1), *(0, 16, 32), *(1, 0, 0)]


def test_visible_devices_are_chosen_by_index_or_uuid(monkeypatch, tmp_path):
    monkeypatch.setenv("CLFREQ_STATE_DIR", str(tmp_path / "three"))
    uuids = [gpu.uuid.decode() for gpu in simulate_cuda(monkeypatch, "v100-sxm2,v100-sxm2,v100-sxm2")]
    body = """
        import uuid
        for device in range(0 if status("Init", 0) else get("DeviceGetCount", kind=c_int)):
            call("DeviceGetUuid_v2", found := ctypes.create_string_buffer(16), device)
            print(f"GPU-{uuid.UUID(bytes=found.raw)}")
    """
    assert printed(body) == uuids
    for visible, indices in {"2,0": [2, 0], f"{uuids[1][:12]},0": [1, 0], "1,7,0": [1], "": []}.items():
        assert printed(body, CUDA_VISIBLE_DEVICES=visible) == [uuids[index] for index in indices]


def test_a_look_up_goes_by_version_and_flags():
    body = """
        address = lambda name: ctypes.cast(getattr(library, "cu" + name), c_void_p).value
        assert look_up("StreamGetCtx", 12040) == (address("StreamGetCtx"), 0)
        assert look_up("StreamGetCtx", 12050, 1) == (address("StreamGetCtx_v2"), 0)
        assert look_up("StreamGetCtx", 13000, 2) == (address("StreamGetCtx_v2_ptsz"), 0)
        assert look_up("Init", 13000, 2) == (address("Init"), 0)
        assert look_up("Nothing", 13000) == (None, 1)
        assert look_up("LaunchKernelEx", 11040) == (None, 2)
        print(status("GetProcAddress_v2", b"cuInit", byref(c_void_p()), 13010, 0, None))
    """
    assert numbers(body) == [1]


@pytest.mark.parametrize(("version", "present"), [(11040, [1, 0, 0]), (14000, [1, 1, 1])])
def test_another_version_has_other_functions(monkeypatch, cuda_driver_of, version, present):
    simulate_cuda(monkeypatch, library=cuda_driver_of(version))
    body = """
        print(get("DriverGetVersion", kind=c_int))
        print(*(+hasattr(library, name) for name in ("cuGetProcAddress", "cuGetProcAddress_v2", "cuLaunchKernel_v2")))
    """
    assert numbers(body) == [version, *present]
