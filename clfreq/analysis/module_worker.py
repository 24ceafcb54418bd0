"""The disposable process that unpacks a CUDA module's PTX, and counts some of its kernels."""

import logging
import os
import time
from dataclasses import asdict
from typing import Any

import cramjam

from clfreq.analysis import disposable
from clfreq.analysis.ptx import Listing
from clfreq.analysis.types import MAX_UNPACKED_BYTES, PackedPtx
from clfreq.core.errors import InputError
from clfreq.system.files import MB

log = logging.getLogger("clfreq")
NICENESS = 15


def unpack(packed: bytes, packing: str, unpacked_bytes: int) -> str:
    if not packing:
        return packed.decode("latin-1")
    unpackers = {"lz4": cramjam.lz4.decompress_block_into, "zstd": cramjam.zstd.decompress_into}
    if packing not in unpackers or not 0 < unpacked_bytes <= MAX_UNPACKED_BYTES:
        raise InputError(f"the PTX is packed in an unknown way, or is larger than {MAX_UNPACKED_BYTES // MB} MB")
    room = bytearray(unpacked_bytes)
    if packing == "lz4":  # cramjam takes a block to start with its size
        packed = unpacked_bytes.to_bytes(4, "little") + packed
    try:
        unpackers[packing](packed, room)
    except cramjam.DecompressionError as error:
        raise InputError(f"the PTX is damaged: {error}") from None
    return room.decode("latin-1")


def _answer(question: dict[str, Any]) -> dict[str, Any]:
    """A kernel that cannot be counted is left out. ``cpu_s`` is all that this process has used."""
    ptx, names = PackedPtx(**question["ptx"]), question["names"]
    try:
        listing = Listing(unpack(os.pread(ptx.fd, ptx.length, ptx.offset), ptx.packing, ptx.unpacked_bytes))
        kernels = [asdict(listing.kernel(name)) for name in names if name in listing.entries]
        log.info("counted %d of a module's %d kernels", len(kernels), len(listing.entries))
    except InputError as error:
        log.warning("could not analyse a module: %s", error)
        kernels = []
    return {"kernels": kernels, "cpu_s": time.process_time()}


def main() -> None:
    disposable.serve(_answer, NICENESS)
