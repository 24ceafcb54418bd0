"""Version 1 of the keeper's protocol, as the first release speaks it. Installed services depend on these lines."""

import json

import pytest

from clfreq.core.clocks import Clocks
from clfreq.wire import keeper as wire

LOW, HIGH = Clocks(0, 1593), Clocks(1410, 1593)
REQUESTS = {
    '{"v": 1, "pids": [7], "op": "hello"}': wire.Hello(pids=[7]),
    '{"v": 1, "pids": [], "op": "status"}': wire.Status(pids=[]),
    '{"v": 1, "pids": [7], "gpu": "GPU-1", "op": "open"}': wire.Open("GPU-1", pids=[7]),
    '{"v": 1, "pids": [7], "gpu": "GPU-1", "op": "release"}': wire.Release("GPU-1", pids=[7]),
    '{"v": 1, "pids": [7], "gpu": "GPU-1", "op": "reset"}': wire.Reset("GPU-1", pids=[7]),
    '{"v": 1, "pids": [7], "gpu": "GPU-1", "op": "lease", "clocks": null, "auto_boost": true, "lasts_s": null}': (
        wire.Lease("GPU-1", None, pids=[7])
    ),
    '{"v": 1, "pids": [], "gpu": "G", "op": "lease", "clocks": [1410, 1593], "auto_boost": false, "lasts_s": 10.0}': (
        wire.Lease("G", HIGH, False, 10, pids=[])
    ),
}
REPLIES = {
    '{"v": 1, "service": true, "requests_per_second": 500}': wire.Welcome(True, 500),
    '{"v": 1, "clean": false, "leases": 2}': wire.ResetOutcome(False, 2),
    '{"v": 1, "clean": false, "leases": 0, "cause": "why"}': wire.ResetOutcome(False, 0, "why"),
    '{"v": 1, "error": "why", "kind": "refused"}': wire.Refusal("why", "refused"),
    '{"v": 1, "clocks": null, "low": [0, 1593], "high": [1410, 1593], "shared": false, "standing_down": "why"}': (
        wire.Grant(None, LOW, HIGH, False, "why")
    ),
    """{"v": 1, "gpus": {"GPU-1": {"set": {"core_mhz": 1410, "mem_mhz": 1593}, "standing_down": null,
        "leases": [{"uid": 0, "pids": [7], "clocks": null}]}}}""": (
        wire.Overview({"GPU-1": wire.GpuStatus(HIGH, [wire.LeaseStatus(0, [7], None)])})
    ),
}


def with_a_new_field(line):
    return json.dumps({**json.loads(line), "later": 1}).encode()


@pytest.mark.parametrize(("line", "message"), REQUESTS.items())
def test_a_request_is_the_same_both_ways(line, message):
    assert json.loads(wire.encode(message)) == json.loads(line)
    assert wire.decode_request(line.encode()) == wire.decode_request(with_a_new_field(line)) == message


@pytest.mark.parametrize(("line", "message"), REPLIES.items())
def test_a_reply_is_the_same_both_ways(line, message):
    expected = wire.Grant if isinstance(message, wire.Refusal) else type(message)
    assert json.loads(wire.encode(message)) == json.loads(line)
    assert wire.decode_reply(line.encode(), expected) == wire.decode_reply(with_a_new_field(line), expected) == message


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"[]", "version unknown"),
        (b'{"v": 2}', "version 2"),
        (b'{"v": 1}', "malformed"),
        (b'{"v": 1, "clocks": [1]}', "malformed"),
    ],
)
def test_a_reply_that_makes_no_sense_is_named(line, cause):
    with pytest.raises(wire.BadMessage, match=cause):
        wire.decode_reply(line, wire.Grant)
