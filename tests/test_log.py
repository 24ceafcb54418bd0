"""``CLFREQ_LOG``."""

import contextlib
import os
import re
import sys
import textwrap

import pytest
from support import eventually, helpers, run

from clfreq.analysis import analyse_source
from clfreq.core.clocks import Clocks
from clfreq.core.errors import ControlError, InputError
from clfreq.gpu import open_gpus
from clfreq.keeper.client import KeeperClient
from clfreq.system import log

PRELUDE = """
import logging, os, subprocess, sys, threading
from clfreq.system import log
logger = logging.getLogger("clfreq")
"""
LINE = r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}[+-]\d\d:\d\d (\w+)\[\d+] ([A-Z]+) (.*)"


def helper(body, **options):
    return run([sys.executable, "-c", PRELUDE + textwrap.dedent(body)], **options)


def records(path):
    """The helper, the level and the text of each line."""
    return [re.fullmatch(LINE, line).groups() for line in path.read_text().splitlines()]


def test_without_the_variable_nothing_is_written_or_said(tmp_path):
    done = helper("print(log.start('governor')); logger.error('lost')", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("None\n", "") and not list(tmp_path.iterdir())


def test_later_helpers_share_the_file_from_any_folder(tmp_path):
    child = PRELUDE + "log.start('keeper'); logger.debug('second')"
    body = f"""
        log.start("governor", 77), log.start("governor", 78)
        logger.info("first")
        subprocess.run([sys.executable, "-c", {child!r}], cwd="/")
    """
    helper(body, cwd=tmp_path, CLFREQ_LOG="%r-%p-%%p.log", SLURM_PROCID="3")
    assert records(tmp_path / "3-77-%p.log") == [("governor", "INFO", "first"), ("keeper", "DEBUG", "second")]


def test_a_record_is_one_line_and_uncaught_exceptions_are_recorded(tmp_path):
    body = r"""
        log.start("governor")
        logger.info("kernel %s", "a\nb\r\x1b[2J\u2028\udc80é")
        logger.info("x" * 1_000_000)
        thread = threading.Thread(target=lambda: 1 / 0, name="reader")
        thread.start(), thread.join()
        raise ValueError("two\nlines")
    """
    helper(body, status=1, CLFREQ_LOG=str(tmp_path / "log"))
    name, long, in_thread, in_main = (text for _, _, text in records(tmp_path / "log"))
    assert name == r"kernel a\nb\r\x1b[2J\u2028\udc80é" and len(long) < log.MAX_TEXT_CHARACTERS + 10
    assert re.search("reader: Traceback.*ZeroDivisionError", in_thread)
    assert "Traceback" in in_main and in_main.endswith(r"ValueError: two\nlines")


def test_a_full_log_ends_with_one_line_that_says_so(tmp_path):
    with (path := tmp_path / "log").open("wb") as file:
        file.truncate(log.MAX_BYTES - 500)
    for _ in range(2):
        helper("log.start('governor')\nfor n in range(100): logger.info('line %d', n)", CLFREQ_LOG=str(path))
    with path.open("rb") as file:
        file.seek(log.MAX_BYTES - 500)
        tail = file.read().decode()
    assert len(tail) < 800 and tail.count("ends here") == 1 and tail.endswith("ends here, at 64 MB\n")


@pytest.mark.parametrize("name", ["none/a\nb", ".", "pipe"])
def test_a_file_that_cannot_be_opened_is_one_line(tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    done = helper("print(log.start('governor')); logger.error('lost')", cwd=tmp_path, CLFREQ_LOG=name)
    assert done.stdout.startswith("cannot write the log to /") and done.stdout.count("\n") == 1 and not done.stderr


def test_a_jobs_keeper_logs_leases_clocks_and_refusals(gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("CLFREQ_LOG", str(tmp_path / "log"))
    (real,) = open_gpus()
    with contextlib.closing(KeeperClient()) as keeper:
        for _ in range(3):  # renewals are not logged
            keeper.lease(real, Clocks(900, 1593))
        with pytest.raises(ControlError):
            keeper.lease(real, Clocks(901, 1593))
    eventually(lambda: not helpers("keeper"))
    said = [text for name, _, text in records(tmp_path / "log") if name == "keeper"]
    for event in ("leases 900/1593", "is set to 900/1593", "refused", "has ended", "is restored"):
        assert sum(event in text for text in said) == 1, (event, said)


def test_the_analysis_worker_logs_each_time_or_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CLFREQ_LOG", str(tmp_path / "log"))
    analyse_source("kernel void twice(global float *a) { a[0] *= 2; }")
    with pytest.raises(InputError):
        analyse_source("kernel void broken() { missing(); }")
    good, bad = (record for record in records(tmp_path / "log") if record[1] != "DEBUG")
    assert good[:2] == ("analysis", "INFO") and re.search(r"in [\d.]+ s: twice", good[2])
    assert bad[:2] == ("analysis", "WARNING") and "missing" in bad[2]
