"""The real shim in real programs, heard by a listener that stands where the governor would."""

import json
import mmap
import os
import random
import re
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from itertools import pairwise
from typing import get_args

import msgspec
import pytest
from support import ROOT, eventually, run, start
from test_native import NEEDS_POCL, build

from clfreq.core import settings
from clfreq.taps import routes
from clfreq.wire import header, hello, shim

# `hold` runs until the host lets it go. The shim's controls work as they do under `install`.
HOLDING = """
import mmap, os, time
import numpy as np, pyopencl as cl
from clfreq.taps import shim
controls = shim.controls()
controls.configure(os.environ["_CLFREQ_JOB"].encode(), b"", b"energy", b"", b"")
controls.attach(cl._cl.__file__.encode(), True)
context = cl.create_some_context(interactive=False)
queue = cl.CommandQueue(context, properties=cl.command_queue_properties.PROFILING_ENABLE * ("PROFILE" in os.environ))
source = "kernel void hold(global volatile int *is_held) { while (*is_held); }"
(kernel,) = cl.Program(context, source).build().all_kernels()
is_held = np.frombuffer(mmap.mmap(-1, 4096), np.int32)
flag = cl.Buffer(context, cl.mem_flags.USE_HOST_PTR, hostbuf=is_held)

def hold(seconds):
    time.sleep(0.015)
    is_held[0] = seconds > 0
    event = kernel(queue, (1,), None, flag)
    time.sleep(seconds)
    is_held[0] = 0
    event.wait()
    controls.ask(b"sync")
    return event
"""


class Listener:
    """Hears one process out. It answers each question at once, and opens each gate after ``hold_s``."""

    def __init__(self, hold_s=0.0, **variables):
        self.hold_s, self.stream, self.heard = hold_s, b"", []
        job = f"clfreq-test-{uuid.uuid4().hex}"
        self.variables = {"_CLFREQ_JOB": job, "LD_PRELOAD": routes.SHIM, "CLFREQ_POLICY": "energy", **variables}
        self._server = socket.create_server(f"\0{job}", family=socket.AF_UNIX)
        self._server.settimeout(100)
        self._error = None
        self.reading = threading.Lock()  # whoever holds it keeps the listener from going on
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def _listen(self):
        try:
            with self._server, self._server.accept()[0] as connection:
                self.hello, (memory,), _, _ = socket.recv_fds(connection, 1, 1)
                self.counts = memoryview(mmap.mmap(memory, 0, prot=mmap.PROT_READ)).cast("Q")
                os.close(memory)
                reader = shim.Reader()
                while data := connection.recv(1 << 16):
                    with self.reading:
                        self.stream += data
                    for message, attached in reader.feed(data):
                        self.heard.append((message, attached))
                        self._answer(connection, message)
        except Exception as error:
            self._error = error

    def _answer(self, connection, message):
        is_at_gate = isinstance(message, shim.Start) and message.ticket
        if is_at_gate:
            time.sleep(self.hold_s)
        if is_at_gate or isinstance(message, shim.Question):
            connection.sendall(shim.Answer.GO.line(message.ticket))

    def finish(self):
        self._thread.join()
        if self._error:
            raise self._error

    def of(self, *kinds):
        return [message for message, _ in self.heard if type(message) in kinds]


def hear(*command, **options):
    listener = Listener(**options)
    listener.done = run(command, **listener.variables)
    listener.finish()
    assert listener.done.stderr == ""
    return listener


def hear_holding(body, **variables):
    listener = Listener(**variables)
    listener.variables.update(LD_PRELOAD="", CLFREQ_POLICY="", PYOPENCL_NO_CACHE="1")
    listener.done = run([sys.executable, "-c", HOLDING + body], **listener.variables)
    listener.finish()
    return listener


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    return build(tmp_path_factory.mktemp("wire") / "app", "-lOpenCL", "-pthread")


def test_the_shims_constants_are_up_to_date():
    assert (ROOT / "shim/core/wire.h").read_text() == header.render(), "run python -m clfreq.wire.header"


def test_the_core_knows_no_api():
    files = list(ROOT.glob("shim/core/*"))
    assert files
    assert [
        file.name for file in files if re.search(r"(?i:opencl|cuda)|\bc[lu][A-Z_]|\bC[LU]_", file.read_text())
    ] == []


@NEEDS_POCL
def test_every_message_is_sent_as_it_is_declared(tmp_path, app):
    binary = tmp_path / "program.bin"
    listeners = [
        hear(app, "ways", CLFREQ_SWITCH="launch"),
        hear(app, "save", binary),
        hear(app, "load", binary),
        hear_holding("hold(0); controls.pause()"),
    ]
    assert {listener.hello for listener in listeners} == {hello.SHIM}
    assert {type(message) for each in listeners for message, _ in each.heard} == set(get_args(shim.Message))
    for listener in listeners:  # decoding alone would pass over a misspelt field that has a default
        rest = listener.stream
        for message, attached in listener.heard:
            line, _, rest = rest.partition(b"\n")
            assert json.loads(line).items() <= json.loads(msgspec.json.encode(message)).items()
            rest = rest.removeprefix(attached)
        assert rest == b""
    assert listeners[1].of(shim.Saved)[0].hash == listeners[2].of(shim.Binary)[0].hash


@NEEDS_POCL
def test_a_slot_names_its_program_device_and_arguments(app):
    listener = hear(app, "ways")
    (device,), (built,), (compiled,), (linked,) = map(listener.of, (shim.Device, shim.Build, shim.Compile, shim.Link))
    first, *_, last = listener.of(shim.Slot)
    assert (first.id, first.name, first.program, first.device) == (0, "count", built.id, device.id)
    assert (first.global_size, first.local_size, first.arguments[:3]) == ((1,), (), (4096, 4096, "01000000"))
    assert (last.program, linked.units, linked.library) == (linked.id, (compiled.id,), False)
    assert next(source for message, source in listener.heard if message is built).startswith(b"kernel void count(")


@NEEDS_POCL
def test_every_setting_arrives_whatever_it_holds(app):
    values = tuple(f"{place}" + '"\t\\' * 7 for place in range(len(settings.VARIABLES)))
    listener = hear(app, "ways", **dict(zip(settings.VARIABLES, values, strict=True)))
    assert {message.settings for message in listener.of(shim.Configure, shim.Slot)} == {values}


@NEEDS_POCL
def test_watched_launches_and_their_bags_add_up_on_each_queue(app):
    rounds = 2000
    listener = hear(app, "queues", rounds)
    names, ends, by_queue = [slot.name for slot in listener.of(shim.Slot)], listener.of(shim.End), {}
    for end in ends:
        for slot, count in (*end.bag, (end.slot, 1)):
            by_queue.setdefault(end.queue, Counter())[names[slot]] += count
    assert list(by_queue.values()) == [{"count": n * rounds + 1, "wave": n * rounds // 5} for n in (1, 2, 3)]
    launched = sum(counts.total() for counts in by_queue.values())
    assert sum(listener.counts[: len(names)]) == launched
    assert len(ends) < launched / 4
    assert all(end.ok and end.start_ns <= end.end_ns and not end.held_ns for end in ends)


@NEEDS_POCL
def test_a_governor_that_is_behind_is_sent_few_slots_and_reports(app):
    count, listener = 200_000, Listener()
    with start([app, "changing", count], **listener.variables) as process:
        with listener.reading:
            assert process.stdout.readline() == "done\n"
        assert process.communicate() == ("", "")
    listener.finish()
    ends = listener.of(shim.End)
    assert len(ends) < count / 64
    assert sum(1 + sum(launches for _, launches in end.bag) for end in ends) == pytest.approx(count, abs=1000)
    assert sum(listener.counts) == count


@NEEDS_POCL
def test_an_end_says_whether_more_is_waiting(app):
    listener = Listener()
    with start([app, "backlog"], **listener.variables) as process:
        eventually(lambda: len(listener.of(shim.End)) == 3)  # so a batch goes out with nothing to push it
        process.communicate("\n")
    listener.finish()
    assert [end.more for end in listener.of(shim.End)] == [True, True, False, False]


@NEEDS_POCL
def test_a_gated_launch_says_how_long_it_was_held(app):
    listener = hear(app, "ways", hold_s=0.03, CLFREQ_SWITCH="launch")
    starts, ends = listener.of(shim.Start), listener.of(shim.End)
    assert len({end.ticket for end in ends}) == 8
    for ready, end in zip(starts, ends, strict=True):
        assert (end.ticket, end.queue, end.slot) == (ready.ticket, ready.queue, ready.slot)
        assert end.queued_ns <= ready.at_ns == end.start_ns - end.held_ns
        assert end.held_ns >= 30_000_000


@NEEDS_POCL
def test_a_sync_comes_after_the_end_of_every_launch_that_is_over():
    listener = hear_holding("for _ in range(20): hold(0)")
    assert [type(message) for message in listener.of(shim.End, shim.Sync)] == [shim.End, shim.Sync] * 20


@NEEDS_POCL
def test_the_start_of_a_short_kernel_is_sent_only_once_it_has_run_long():
    listener = hear_holding("for seconds in [0] * 30 + [0.003] * 20 + [0.3]: hold(seconds)")
    *short, long = listener.of(shim.End)[30:]  # by when the time that the first took to compile is forgotten
    started_ns = {start.at_ns for start in listener.of(shim.Start)}
    assert long.start_ns in started_ns
    assert sum(end.start_ns in started_ns for end in short) < len(short) / 2  # on a busy host some do run long


@NEEDS_POCL
def test_a_queue_with_profiling_gives_exact_durations():
    listener = hear_holding("event = hold(0.05); print(event.profile.end - event.profile.start)", PROFILE="1")
    assert [end.end_ns - end.start_ns for end in listener.of(shim.End)] == [int(listener.done.stdout)]


@pytest.mark.parametrize("seed", range(20))
def test_the_reader_gives_the_same_messages_however_the_bytes_are_cut(seed):
    chance = random.Random(seed)

    def any_message():
        attached = bytes(chance.choices(b'\n{}"\0\xffa', k=chance.choice([0, 1, 2, 300])))
        number = chance.getrandbits(64)
        return chance.choice(
            [
                (shim.Build(number, 1, options="-D\n\xe9", bytes=len(attached)), attached),
                (shim.Compile(number, 1, headers={"a.h": "\n"}, bytes=len(attached)), attached),
                (shim.Binary(number, "0-1", len(attached)), attached),
                (shim.End(0, number, 1, 2, 3, bag=((1, 2),), more=True), b""),
                (shim.Sync(number), b""),
            ]
        )

    sent = [any_message() for _ in range(40)]
    stream = b"".join(msgspec.json.encode(message) + b"\n" + attached for message, attached in sent)
    for pieces in (1, 5, 200, len(stream)):
        cuts = [0, *sorted(chance.sample(range(len(stream)), pieces - 1)), len(stream)]
        reader = shim.Reader()
        assert [found for begin, end in pairwise(cuts) for found in reader.feed(stream[begin:end])] == sent
