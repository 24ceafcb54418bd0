"""What the report counts and names, for each way to load a kernel and to launch it."""

import struct

import pytest
from support import ROOT, by_name, cuda_program, launch_counts, program, the_line, wrapped

pytestmark = pytest.mark.usefixtures("cuda_gpu")

PTX = ROOT / "tests/native/cuda_kernels.ptx"


def test_every_way_to_load_ptx_gives_the_kernel_its_name_and_features(tmp_path):
    body = f"""
        context, none = Context(), (None, None, 0) * 2

        def image(name):
            return PTX.read_bytes().replace(b"spin", name)

        def path(name):
            (file := Path({str(tmp_path)!r}, name.decode())).write_bytes(image(name))
            return bytes(file)

        def library(name):
            return get("LibraryLoadData", image(name), *none)

        modules = {{
            b"file": get("ModuleLoad", path(b"file")),
            b"data": get("ModuleLoadData", image(b"data")),
            b"options": get("ModuleLoadDataEx", image(b"options"), 0, None, None),
            b"library_module": get("LibraryGetModule", library(b"library_module")),
        }}
        for name, module in modules.items():
            context.launch(get("ModuleGetFunction", module, name))
        context.launch(get("LibraryGetKernel", library(b"kernel"), b"kernel"))
        context.launch(get("LibraryGetKernel", get("LibraryLoadFromFile", path(b"stored"), *none), b"stored"))
        context.launch(get("KernelGetFunction", get("LibraryGetKernel", library(b"function"), b"function")))
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr) == ("7\n", "")
    assert launch_counts(report) == dict.fromkeys("file data options library_module kernel stored function".split(), 1)
    assert [name for name, kernel in by_name(report).items() if not kernel["analysed"]] == []


def test_a_fat_binary_as_the_runtime_hands_it_over(tmp_path):
    ptx = PTX.read_bytes().ljust(2048, b"\0")
    entry = struct.pack("<HHIQIIIIIIQQQ", 1, 0x101, 64, len(ptx), 0, 0, 0x70000, 70, 0, 0, 0x11, 0, 0) + ptx
    image = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(entry)) + entry
    body = f"""
        context, fat = Context(), ctypes.create_string_buffer({image!r})
        wrapper = (c_uint64 * 3)(1 << 32 | 0x466243B1, ctypes.addressof(fat), 0)
        context.launch(get("ModuleGetFunction", get("ModuleLoadFatBinary", fat), b"spin"))
        loaded = get("LibraryLoadData", wrapper, *(None, None, 0) * 2)
        context.launch(get("LibraryGetKernel", loaded, b"_Z5scalePfi"), times=2)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr, launch_counts(report)) == ("3\n", "", {"spin": 1, "scale(float*, int)": 2})
    assert all(kernel["analysed"] for kernel in report["kernels"])


def test_machine_code_is_counted_without_features_or_complaint(tmp_path):
    declaration = b".entry compiled(.param .u64 counter) {}".ljust(64)
    header = struct.pack("<16sHHIQQQIHHHHHH", b"\x7fELF\2\1\1", 2, 190, 1, 0, 0, 128, 0, 64, 0, 0, 64, 1, 0)
    body = f"""
        context, module = Context(), get("ModuleLoadData", {header + declaration + bytes(64)!r})
        context.launch(get("ModuleGetFunction", module, b"compiled"), times=3)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr) == ("3\n", "")
    assert [(kernel["name"], kernel["launches"], kernel["analysed"]) for kernel in report["kernels"]] == [
        ("compiled", 3, False)
    ]


def test_arguments_in_one_buffer_and_many_short_launches(tmp_path):
    body = """
        context = Context()
        buffer, size = (c_uint64 * 2)(context.counter, 1000), c_uint64(12)
        extra = (c_uint64 * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
        call("LaunchKernel", context.function("stream"), 5, 1, 1, 32, 1, 1, 0, 0, None, extra)
        context.launch(context.function("spin"), 5, times=20_000)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, launch_counts(report)) == ("20001\n", {"stream": 1, "spin": 20_000})


def test_a_handle_that_is_used_again_is_another_kernel(tmp_path):
    body = """
        context, handles = Context(), set()
        for times, name in enumerate([b"first", b"second"], 1):
            module = get("ModuleLoadData", PTX.read_bytes().replace(b"spin", name))
            handles.add(function := get("ModuleGetFunction", module, name))
            context.launch(function, times=times)
            call("ModuleUnload", module)
        print(len(handles), context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, launch_counts(report)) == ("1 3\n", {"first": 1, "second": 2})


def test_a_graph_is_one_launch_however_it_was_made(tmp_path):
    body = """
        context = Context()
        graphs = [context.capture(*["spin"] * count) for count in (2, 3, 4, 5)]
        get("GraphAddChildGraphNode", graphs[3], None, 0, graphs[0])
        executables = [
            get("GraphInstantiate", graphs[0], None, None, 0),
            get("GraphInstantiate_v2", graphs[1], None, None, 0),
            get("GraphInstantiateWithParams", graphs[2], (c_uint64 * 4)()),
            get("GraphInstantiateWithFlags", graphs[3], 0),
        ]
        for graph, executable in zip(graphs, executables):
            call("GraphDestroy", graph)
            call("GraphLaunch", executable, 0)
        call("GraphExecUpdate_v2", executables[0], context.capture("spin", "spin", blocks=7), (c_uint64 * 3)())
        call("GraphLaunch", executables[0], 0)
        call("GraphExecDestroy", executables[0])
        assert get("GraphInstantiateWithFlags", context.capture(*["stream"] * 6), 0) == executables[0]
        call("GraphLaunch", executables[0], 0)
        print(context.ran())
    """
    done, report = wrapped(tmp_path, cuda_program(body))
    assert (done.stdout, done.stderr) == ("24\n", "")
    assert launch_counts(report) == {f"graph of {n} kernels": 2 if n == 2 else 1 for n in (2, 3, 4, 6, 7)}


def test_a_long_kernel_is_timed(tmp_path):
    body = "(context := Context()).launch('spin', 50_000, times=10); context.ran()"
    _, report = wrapped(tmp_path, cuda_program(body), CLFREQ_MODE="observe")
    assert by_name(report)["spin"]["measured"]["time_ms"] == pytest.approx(50, rel=0.1)


@pytest.mark.parametrize(
    ("apis", "seen"), [("", {"spin": 2, "stream": 1}), ("cuda", {"spin": 2}), ("opencl", {"stream": 1})]
)
def test_either_tap_can_be_turned_off(tmp_path, apis, seen):
    body = f"""
        sys.path.append({str(PTX.parent)!r})
        from cuda_driver import Context
        (context := Context()).launch("spin", times=2)
        launch("stream").wait()
        print(context.ran())
    """
    done, report = wrapped(tmp_path, program(tmp_path, body), CLFREQ_APIS=apis)
    assert (done.stdout, launch_counts(report)) == ("2\n", seen)


def test_switching_at_each_launch_falls_back_to_auto(tmp_path):
    body = "(context := Context()).launch('spin', times=3); context.launch('stream'); print(context.ran())"
    done, report = wrapped(tmp_path, cuda_program(body), CLFREQ_SWITCH="launch")
    assert "using auto" in the_line(done.stderr)
    assert (done.stdout, report["switch"], launch_counts(report)) == ("4\n", "auto", {"spin": 3, "stream": 1})
