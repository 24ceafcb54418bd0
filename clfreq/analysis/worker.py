"""The disposable process in which clang and LLVM run."""

import logging
import os
import time
from dataclasses import asdict
from typing import Any

from clfreq.analysis import disposable, ptx, spirv
from clfreq.analysis.cache import fingerprint
from clfreq.analysis.clang import compile_unit
from clfreq.analysis.members import Layouts
from clfreq.analysis.types import Unit
from clfreq.core.errors import InputError

logger = logging.getLogger("clfreq")
NICENESS = 5


def _analyse(units: list[Unit]) -> dict[str, Any]:
    if any(spirv.is_spirv(unit.source) for unit in units):
        if len(units) > 1:
            raise InputError("SPIR-V that is linked with other programs is not analysed")
        return {"included": [{}], "kernels": [asdict(kernel) for kernel in spirv.count_kernels(units[0].source)]}
    if units[0].source.startswith("; SPIR-V"):
        raise InputError("this is SPIR-V assembly: make a binary of it with spirv-as")
    if units[0].language == "ptx":
        return {"included": [{}], "kernels": [asdict(kernel) for kernel in ptx.count_kernels(units[0].source)]}
    from clfreq.analysis.ir import count_kernels

    modules, included, dumps = [], [], ""
    for unit in units:
        if unit.language == "ir":
            module, paths = unit.source.encode("latin-1"), list[str]()
        else:
            os.chdir(unit.folder if os.path.isdir(unit.folder) else "/")
            module, paths, dump = compile_unit(unit)
            dumps += dump
        modules.append(module)
        included.append({path: fingerprint(path) for path in paths})
    return {"included": included, "kernels": [asdict(kernel) for kernel in count_kernels(modules, Layouts(dumps))]}


def _answer(units: list[Unit]) -> dict[str, Any]:
    what = f"{sum(len(unit.source) for unit in units)} bytes of {units[0].language}"
    began_s = time.monotonic()
    logger.debug("analysing %s", what)  # all that is left of an analysis that crashes or runs out of time
    try:
        reply = _analyse(units)
    except (InputError, OSError, ImportError) as error:
        logger.warning("could not analyse %s, after %.2f s: %s", what, time.monotonic() - began_s, error)
        return {"error": str(error)}
    names = ", ".join(kernel["name"] for kernel in reply["kernels"])
    logger.info("analysed %s in %.2f s: %s", what, time.monotonic() - began_s, names or "no kernel")
    return reply


def main() -> None:
    disposable.serve(lambda units: _answer([Unit(**unit) for unit in units]), NICENESS)
