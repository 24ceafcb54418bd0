"""A capture is never disturbed, though the shim is watching other streams all the while."""

import pytest
from support import cuda_program, launch_counts, run, wrapped

pytestmark = pytest.mark.usefixtures("cuda_gpu")


def test_in_each_mode_and_from_any_thread(tmp_path):
    """Kernels of 5 ms are always watched. They are launched before each capture, and during it from two threads."""
    body = """
        context, busy, side = Context(), new_stream(), new_stream()

        def capture(stream, mode):
            context.launch("spin", 5000, busy, times=2)
            call("StreamBeginCapture_v2", stream, mode)
            context.launch("stream", 5000, stream)
            call("StreamWaitEvent", side, record(stream), 0)
            context.launch("stream", 5000, side)
            context.launch("spin", 5000, busy)
            in_thread(lambda: context.launch("spin", 5000, new_stream()))
            time.sleep(0.03)
            call("StreamWaitEvent", stream, record(side), 0)
            error, graph = end_capture(stream)
            call("GraphGetNodes", graph, None, byref(nodes := c_uint64()))
            call("ThreadExchangeStreamCaptureMode", byref(own_mode := c_int(GLOBAL)))
            call("GraphLaunch", get("GraphInstantiateWithFlags", graph, 0), stream)
            return error, nodes.value, own_mode.value

        results = set()
        for stream in new_stream(), new_stream(0), PER_THREAD:
            for mode in GLOBAL, THREAD_LOCAL, RELAXED:
                context.launch("spin", 5000, LEGACY)
                context.launch("spin", 5000, stream)
                results |= {capture(stream, mode), in_thread(lambda: capture(stream, mode))}
        print(results, context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr) == ("{(0, 2, 0)} 126\n", "")
    assert launch_counts(report) == {"spin": 90, "graph of 2 kernels": 18}


def test_the_programs_first_launch_may_be_a_captured_one(tmp_path):
    body = """
        context = Context()
        call("GraphLaunch", get("GraphInstantiateWithFlags", context.capture("spin", "stream"), 0), 0)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr, launch_counts(report)) == ("2\n", "", {"graph of 2 kernels": 1})


def test_captures_begin_and_end_while_another_thread_launches(tmp_path):
    body = """
        context, is_over, launched = Context(), threading.Event(), []

        def keep_launching():
            context.enter()
            stream = new_stream()
            while not is_over.wait(0.001):
                context.launch("spin", 500 + 100 * (len(launched) % 50), stream)
                launched.append(1)

        (thread := threading.Thread(target=keep_launching, daemon=True)).start()
        while len(launched) < 200:
            call("GraphDestroy", context.capture("stream", "stream"))
        is_over.set()
        thread.join()
        assert context.ran() == len(launched)
        print(len(launched))
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert launch_counts(report) == {"spin": int(done.stdout)}


def test_a_capture_that_the_program_spoils_fails_as_it_would_bare(tmp_path):
    body = """
        context, stream = Context(), new_stream(0)
        context.launch("spin", 5000)
        for spoil in lambda: context.try_launch("spin", 5000, LEGACY), lambda: status("StreamQuery", stream):
            call("StreamBeginCapture_v2", stream, GLOBAL)
            print(spoil(), context.try_launch("spin", 5000, stream), end_capture(stream)[0])
        context.launch("spin", 5000, stream)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert done.stdout == run(cuda_program(body)).stdout == "906 901 901\n900 901 901\n2\n"
    assert launch_counts(report) == {"spin": 2}
