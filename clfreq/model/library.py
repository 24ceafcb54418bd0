"""Finds the model to use for a GPU: the one asked for, one fitted for it, or an embedded one."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Protocol

from clfreq.core.clocks import ClockTable
from clfreq.core.errors import InputError, say
from clfreq.gpu.catalog import plain_name
from clfreq.model import default, paper, store
from clfreq.model.curve import Curve
from clfreq.model.evidence import Evidence
from clfreq.system.folders import cache_dir, is_simulated

KINDS = (default.KIND, paper.KIND)


class Model(Protocol):
    def predict(self, evidence: Evidence, table: ClockTable, draws: int = 0) -> Curve:
        """``draws`` is how many possible curves are wanted too, from a model that knows its doubt."""

    def fitted_for(self, table: ClockTable) -> bool: ...


def fitted_path(gpu_name: str, kind: str, simulated: bool = False) -> Path:
    """Where ``clfreq train`` leaves a GPU's model. One fitted to a simulation is kept apart from the real GPU's."""
    folder = cache_dir() / "models" / ("simulated" if simulated else "")
    return folder / f"{plain_name(gpu_name)[:60] or 'gpu'}.{kind}.npz"


def load(path: Path) -> default.DefaultModel | paper.PaperModel:
    """A default model's file holds the GPUs that it was fitted to. The embedded ones join them."""
    kind, arrays = store.load(path)
    try:
        if kind == paper.KIND:
            return paper.PaperModel.of(arrays)
        if kind == default.KIND:
            return default.DefaultModel.of(arrays).over(default.embedded())
    except (KeyError, ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged: {'it lacks ' * isinstance(error, KeyError)}{error}") from None
    raise InputError(f"{path} holds a model of the kind {kind!r}, not a default or paper model")


def find(table: ClockTable, choice: str | Path = "default") -> Model:
    """``choice`` is ``default``, ``paper`` or a model file. Keep the result: a file is read at each call."""
    kind = str(choice).strip().lower()
    if kind not in KINDS:
        if not os.path.exists(choice):
            raise InputError(f"the model {str(choice)!r} is not default, paper or a file")
        return load(Path(choice))
    if path := fitted(table, kind):
        try:
            return load(path)
        except InputError as error:
            say(f"{error}; using the embedded model")
    return embedded(table, kind)


def fitted(table: ClockTable, kind: str = default.KIND) -> Path | None:
    """The file of the model that was fitted for this GPU, if there is one."""
    paths = [fitted_path(table.name, kind, simulated=True)] if is_simulated() else []
    return next((path for path in (*paths, fitted_path(table.name, kind)) if os.path.exists(path)), None)


def embedded(table: ClockTable, kind: str = default.KIND) -> Model:
    return paper.nearest(table) if kind == paper.KIND else default.embedded()
