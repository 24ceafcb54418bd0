"""CUDA jobs of several streams, threads, contexts, processes and GPUs, and on GPUs that others share."""

import json

import pytest
from support import (
    CLFREQ,
    by_name,
    cuda_curves,
    cuda_program,
    eventually,
    launch_counts,
    run,
    simulate_cuda,
    the_line,
    wrapped,
)

from clfreq.core.policy import BALANCED_SLOWDOWN

POINT, BEYOND_ROUNDING = 0.01, 1e-4


@pytest.fixture
def gpus(monkeypatch):
    simulated = simulate_cuda(monkeypatch, "a100-sxm4-80gb,a100-sxm4-80gb,a100-sxm4-80gb")
    yield simulated
    eventually(lambda: not any(gpu.lock_high_mhz for gpu in simulated))


def test_threads_with_streams_and_contexts_of_their_own(tmp_path, cuda_gpu):
    body = """
        shared, ran = Context(), []

        def work(has_own_context):
            (context := Context(is_primary=False) if has_own_context else shared).enter()
            for stream in new_stream(), new_stream(0), PER_THREAD, LEGACY:
                context.launch("spin", 100, stream, times=100)
            if has_own_context:
                ran.append(context.ran())

        threads = [threading.Thread(target=work, args=[i % 2]) for i in range(6)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        print(ran, shared.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr, launch_counts(report)) == ("[400, 400, 400] 1200\n", "", {"spin": 2400})


def test_a_launch_belongs_to_the_gpu_of_its_stream(tmp_path, gpus):
    body = """
        first, stream = Context(0), new_stream()
        function, second = first.function("spin"), Context(1)
        first.launch(function, 5000, stream, times=2)
        second.launch("stream", 5000, times=3)
        print(get("CtxGetCurrent") == second.handle, second.ran(), first.enter() or first.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body), CUDA_VISIBLE_DEVICES=f"2,{gpus[0].uuid.decode()}")
    assert (done.stdout, launch_counts(report)) == ("True 3 2\n", {"spin": 2, "stream": 3})
    assert [by_name(report)[name]["gpu"].encode() for name in ("spin", "stream")] == [gpus[2].uuid, gpus[0].uuid]


def test_ranks_set_the_clocks_of_their_own_gpus_only(tmp_path, gpus):
    rank = """
        from clfreq.gpu.simulated import Simulation
        gpu = Simulation("", Path(os.environ["SIMULATION_FILE"]).parent).gpus[int(os.environ["CUDA_VISIBLE_DEVICES"])]
        context = Context()
        while (ran := context.ran()) < 3000 and (ran < 10 or gpu.core_mhz != 1200):
            context.launch("spin", 10_000)
        os.write(1, b"%d " % ran)
    """
    script = 'for gpu in 2 1 1; do CUDA_VISIBLE_DEVICES=$gpu "$@" & done; wait'
    done, report = wrapped(tmp_path, ["sh", "-c", script, "sh", *cuda_program(rank)], CLFREQ_CLOCKS="1200")
    assert (done.stderr, launch_counts(report)) == ("", {"spin": sum(map(int, done.stdout.split()))})
    assert [any(call.second == 1200 for call in gpu.calls()) for gpu in gpus] == [False, True, True]


# Each gives `spin` and `stream` 2.5 s at stock.
MIXES = {
    "two streams": "for _ in range(2500): context.launch('spin', 1000, one), context.launch('stream', 1000, other)",
    "graphs": "for _ in range(2500): call('GraphLaunch', executable, one)",
}


@pytest.mark.parametrize("name", MIXES)
def test_the_limit_is_kept_where_lower_clocks_cost_time(tmp_path, cuda_gpu, name):
    body = f"""
        context, one, other = Context(), new_stream(), new_stream()
        executable = get("GraphInstantiateWithFlags", context.capture(*["spin", "stream"] * 50, blocks=20), 0)
        {MIXES[name]}
        context.ran()
    """
    wrapped(tmp_path, cuda_program(body))
    stock_j = sum(2.5 * curve[-1].power_w for curve in cuda_curves(cuda_gpu).values())
    assert BEYOND_ROUNDING < cuda_gpu.busy_s / 5 - 1 <= BALANCED_SLOWDOWN + POINT
    assert 1 - cuda_gpu.busy_j / stock_j > BEYOND_ROUNDING  # how much, in 5 s, depends on the host's load


def test_the_next_run_finds_the_profiles_of_a_kernel_and_a_graph(tmp_path, cuda_gpu):
    body = """
        import clfreq
        context = Context()
        executable = get("GraphInstantiateWithFlags", context.capture("stream", "stream", blocks=50_000), 0)
        context.launch("stream", 100_000)
        clfreq.report()  # which waits until the governor is measuring
        context.launch("stream", 100_000, times=12)
        for _ in range(12):
            call("GraphLaunch", executable, 0)
        context.ran()
    """
    stored = []
    for _ in range(2):
        wrapped(tmp_path, cuda_program(body), "--policy", "greenest")
        profiles = json.loads(run([*CLFREQ, "profiles", "--json"]).stdout)["profiles"]
        stored.append(sorted((profile["kernel"], profile["file"]) for profile in profiles))
    assert [kernel.split()[0] for kernel, _ in stored[0]] == ["graph", "stream"]
    assert stored[1] == stored[0]


def test_children_forked_before_and_after_init(tmp_path, cuda_gpu):
    body = """
        if not os.fork():
            (context := Context()).launch("stream", times=5)
            sys.exit(context.ran())
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        context = Context()
        function = context.function("spin")
        for leave in sys.exit, os._exit:
            context.launch(function, 5000, times=10)
            if not os.fork():
                leave(context.try_launch(function))
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout.split(), done.stderr) == (["5", "3", "3", "20"], "")
    assert launch_counts(report) == {"stream": 5, "spin": 20}


def test_contexts_and_streams_end_with_work_queued(tmp_path, cuda_gpu):
    """The driver aborts if the shim then uses one of their events. Their handles come back, for other objects."""
    body = """
        def reset(context):
            call("DevicePrimaryCtxReset_v2", 0)
            call("DevicePrimaryCtxRelease_v2", 0)

        endings = [
            (True, reset),
            (True, lambda context: call("DevicePrimaryCtxRelease_v2", 0)),
            (False, lambda context: call("CtxDestroy_v2", context.handle)),
            (False, lambda context: in_thread(lambda: call("CtxDestroy_v2", context.handle))),
        ]
        for is_primary, end in endings * 2:
            context = Context(is_primary=is_primary)
            for _ in range(2):
                context.launch("spin", 5000, stream := new_stream(), times=2)
                call("StreamDestroy_v2", stream)
            context.launch("stream", 5000)
            end(context)
            time.sleep(0.01)
        call("DevicePrimaryCtxGetState", 0, byref(c_uint()), byref(is_active := c_int()))
        print(is_active.value)
        Context().launch("stream", 60_000_000)
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr, launch_counts(report)) == ("0\n", "", {"spin": 32, "stream": 9})


@pytest.mark.parametrize("sharing", ["mps", "mig"])
def test_a_shared_gpu_is_only_observed_and_one_line_says_so(tmp_path, cuda_gpu, sharing):
    setattr(cuda_gpu, sharing, 1)
    body = "(context := Context()).launch('stream', 10_000, times=50); print(context.ran())"
    done, report = wrapped(tmp_path, cuda_program(body), CLFREQ_CLOCKS="900")
    assert sharing.upper() in the_line(done.stderr)
    assert (done.stdout, launch_counts(report), cuda_gpu.calls()) == ("50\n", {"stream": 50}, [])


def test_compare_finds_the_saving_of_a_lower_clock(cuda_gpu):
    body = """
        import clfreq
        (context := Context()).launch("stream")
        clfreq.report()  # which waits until the governor is measuring
        context.launch("stream", 10_000, times=80)
        context.ran()
    """
    done = run([*CLFREQ, "compare", "--json", "--runs", "2", "--", *cuda_program(body)], CLFREQ_CLOCKS="1050")
    result = json.loads(done.stdout)
    assert all(result["switches"]) and result["energy_j"]["change"] < -0.1
