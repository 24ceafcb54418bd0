"""A sweep's folder while it is being measured. It can be read, and taken up again, after any row."""

from __future__ import annotations

import csv
import hashlib
import io
import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from clfreq.analysis.launch import Description
from clfreq.core.clocks import Clocks, ClockTable
from clfreq.core.errors import InputError
from clfreq.core.features import FEATURES
from clfreq.gpu.catalog import FACTS, read_device
from clfreq.model.evidence import Work
from clfreq.system.files import MB, check_format, read_edited_json, write_atomically
from clfreq.system.tables import read_table
from clfreq.training.cases import Case
from clfreq.training.sweeps import Measurement, read_measurements

FORMAT = 1
WORKLOAD_COLUMNS = ("workload", "role", *FEATURES, "fp64_share", *asdict(Work()))
SWEEP_COLUMNS = ("workload", "core_mhz", "mem_mhz", "time_ms", "power_w", "energy_mj")


def _csv(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> bytes:
    text = io.StringIO()
    cells = ([f"{cell:.6g}" if isinstance(cell, float) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows([columns, *cells])
    return text.getvalue().encode()


def _digest(case: Case) -> str:
    return hashlib.sha256(f"{case.source}\0{case.settings}".encode()).hexdigest()[:16]


class Folder:
    def __init__(self, path: Path, table: ClockTable, simulated: bool) -> None:
        self.path, self._table, self._simulated = path, table, simulated
        self.stock: Clocks | None = None
        self.rows: dict[str, list[Measurement]] = {}
        self.clamped: dict[str, list[Clocks]] = {}
        self._digests: dict[str, str] = {}
        self._workloads: dict[str, list[object]] = {}
        if (path / "device.json").exists():
            self._read()
        elif (path / "sweep.csv").exists() or (path / "workloads.csv").exists():
            raise InputError(f"{path} holds a sweep with no device.json: give another --output")

    def _read(self) -> None:
        path = self.path / "device.json"
        device, table = read_edited_json(path, 16 * MB), read_device(path)
        check_format(device.get("format"), FORMAT, path)
        if (table.name, device.get("simulated")) != (self._table.name, self._simulated):
            kind = "simulated" if device.get("simulated") else "real"
            raise InputError(f"{self.path} holds a sweep of a {kind} {table.name}: give another --output")
        try:
            for name, state in device["resume"].items():
                self._digests[name], self.clamped[name] = state["digest"], [Clocks(*c) for c in state["clamped"]]
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{path} is damaged: its 'resume' is not as clfreq calibrate wrote it") from None
        self.stock = table.stock
        if (self.path / "sweep.csv").exists():
            self.rows = read_measurements(self.path / "sweep.csv", table)
            for row in read_table(self.path / "workloads.csv", ["workload"]):
                self._workloads[row.text("workload")] = [row.cells.get(column, "") for column in WORKLOAD_COLUMNS]

    def missing(self, case: Case, pairs: Sequence[Clocks]) -> list[Clocks]:
        if self._digests.get(case.name, _digest(case)) != _digest(case):
            raise InputError(f"{self.path} holds {case.name} with another source or arguments: give another --output")
        done = {*(row.clocks for row in self.rows.get(case.name, ())), *self.clamped.get(case.name, ())}
        return [pair for pair in pairs if pair not in done]

    def add(self, case: Case, description: Description, clocks: Clocks, row: Measurement | None) -> None:
        """No row means that the GPU did not reach the clocks."""
        self._digests[case.name] = _digest(case)
        if row:
            shares, fp64_share, work = description
            self._workloads[case.name] = [case.name, case.role, *shares.values(), fp64_share]
            self._workloads[case.name] += asdict(Work(**work)).values()
            self.rows.setdefault(case.name, []).append(row)
        else:
            self.clamped.setdefault(case.name, []).append(clocks)
        try:
            self._write()
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}") from None

    def _device(self) -> dict[str, Any]:
        assert self.stock
        table, swept = self._table, {self.stock, *(row.clocks for rows in self.rows.values() for row in rows)}
        return {
            "format": FORMAT,
            "name": table.name,
            "architecture": table.architecture,
            "simulated": self._simulated,
            **{fact: round(value) for fact in FACTS if (value := getattr(table, fact))},
            "stock": self.stock._asdict(),
            "clocks": {mem: sorted(c for c, m in swept if m == mem) for mem in sorted({m for _, m in swept})},
            "resume": {name: {"digest": d, "clamped": self.clamped.get(name, [])} for name, d in self._digests.items()},
        }

    def _write(self) -> None:
        """In this order, no file refers to something that the others do not have yet."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_atomically(self.path / "device.json", json.dumps(self._device()).encode() + b"\n")
        if self.rows:
            write_atomically(self.path / "workloads.csv", _csv(WORKLOAD_COLUMNS, self._workloads.values()))
            rows = (
                (name, *row.clocks, row.time_ms, row.energy_mj / row.time_ms, row.energy_mj)
                for name, measured in self.rows.items()
                for row in measured
            )
            write_atomically(self.path / "sweep.csv", _csv(SWEEP_COLUMNS, rows))
