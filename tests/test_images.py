"""What the shim finds in CUDA's images: real ones, and damaged ones under AddressSanitizer if there is one."""

import os
import shutil
import struct
import subprocess
from random import Random

import pytest
from support import ROOT

from clfreq.analysis.module_worker import unpack
from clfreq.analysis.ptx import count_kernels
from clfreq.core.errors import InputError
from clfreq.wire import shim

SAMPLES = {path.name: path.read_bytes() for path in (ROOT / "tests/samples/cuda").iterdir() if path.suffix != ".cu"}
SAMPLES["kernels.ptx"] += b"\0"
WITH_PTX = sorted(SAMPLES.keys() - {"bare.cubin"})


@pytest.fixture(scope="module")
def announce(tmp_path_factory):
    """Gives each image's message, and the bytes that follow it."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("images")
    build = ["cc", "-D_GNU_SOURCE", ROOT / "tests/native/images.c", ROOT / "shim/core/text.c", "-o", folder / "images"]
    if subprocess.run([*build, "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]).returncode:
        subprocess.run(build, check=True)

    def announce(way, *images):
        paths = [folder / str(number) for number in range(len(images))]
        for path, image in zip(paths, images, strict=True):
            path.write_bytes(image)
        env = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run([folder / "images", way, *paths], capture_output=True, env=env)
        assert done.returncode == 0, done.stderr.decode()
        return shim.Reader().feed(done.stdout)

    return announce


def kernels_in(message, following):
    found = count_kernels(unpack(following, message.packing, message.unpacked_bytes))
    return sorted(found, key=lambda kernel: kernel.name)


def fat_binary(*entries):
    """Each is a kind, an architecture and a payload."""
    headers = (
        struct.pack("<HHIQ6I3Q", kind, 257, 64, len(p), 0, 0, 0, arch, *[0] * 5) + p for kind, arch, p in entries
    )
    body = b"".join(headers)
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, len(body)) + body


@pytest.mark.parametrize("name", WITH_PTX)
def test_every_kind_of_image_gives_the_same_kernels(announce, name):
    (sent,) = announce("memory", SAMPLES[name])
    assert sent[0].is_module and sent[0].packing == {"lz4.fatbin": "lz4", "zstd.fatbin": "zstd"}.get(name, "")
    assert kernels_in(*sent) == sorted(count_kernels(SAMPLES["kernels.ptx"].decode()), key=lambda kernel: kernel.name)
    assert announce("file", SAMPLES[name]) == [sent]


def test_machine_code_and_unknown_layouts_give_an_id_alone(announce):
    newer = SAMPLES["lz4.fatbin"][:4] + b"\2\0" + SAMPLES["lz4.fatbin"][6:16]
    for way in ("memory", "file"):
        for message, following in announce(way, SAMPLES["bare.cubin"], newer, b"\x7fTileIR", b"\0", b"\x7fELF\1"):
            assert message.id and not following


def test_the_runtimes_wrappers_are_looked_into(announce):
    sent = announce("memory", SAMPLES["zstd.fatbin"])
    assert announce("wrapped", SAMPLES["zstd.fatbin"]) == sent
    ((message, following),) = announce("linked", fat_binary((2, 80, SAMPLES["bare.cubin"])), SAMPLES["zstd.fatbin"])
    assert following == sent[0][1] and message.id != sent[0][0].id


def test_the_newest_ptx_that_fits_is_sent(announce):
    image = fat_binary((1, 75, b"older"), (1, 90, b"newer"), (2, 100, b"machine"), (1, 120, bytes(17 << 20)))
    assert announce("memory", image)[0][1] == b"newer"


def test_a_governor_that_is_behind_gets_the_same_id_and_no_ptx(announce):
    ((message, following),) = announce("behind", SAMPLES["lz4.fatbin"])
    assert message.id == announce("memory", SAMPLES["lz4.fatbin"])[0][0].id and not following


def test_different_code_has_different_ids(announce):
    large = Random(0).randbytes(3 << 20)
    images = [
        *SAMPLES.values(),
        SAMPLES["kernels.ptx"].replace(b"mul.f32", b"add.f32"),
        SAMPLES["bare.cubin"][:5000] + b"changed!" + SAMPLES["bare.cubin"][5008:],
        *(fat_binary((2, 80, code)) for code in (large, large[::-1], large + b"more")),
        *(fat_binary((2, 80, large), (1, 80, ptx), (2, 90, large)) for ptx in (b"one", b"two")),
    ]
    assert len({message.id for message, _ in announce("memory", *images)}) == len(images)


def damaged(image, random, intact_bytes):
    """Most of the harm goes to the headers and tables, which are at the ends."""
    image = bytearray(image)
    for _ in range(random.randint(1, 6)):
        low, high = random.choice([(0, 200), (len(image) - 2500, len(image)), (0, len(image))])
        at = max(random.randrange(low, high - 8), intact_bytes) & ~3
        value = random.choice([0, 1, 64, len(image), 2**31, 2**64 - 64, 2**64 - 1, random.getrandbits(64)])
        size = random.choice([2, 4, 8])
        image[at : at + size] = value.to_bytes(8, "little")[:size]
    return bytes(image)


@pytest.mark.parametrize("name", sorted(SAMPLES))
def test_nothing_is_read_outside_a_damaged_image(announce, name):
    """In memory, only the outermost header says where the image ends. A file has a length besides."""
    random, image = Random(name), SAMPLES[name]
    in_memory = [damaged(image, random, 64 if name.endswith("cubin") else 16) for _ in range(300)]
    in_files = [damaged(image, random, 0)[: random.choice([None, random.randrange(len(image))])] for _ in range(300)]
    sent = announce("memory", *in_memory) + announce("bounded", *in_files)
    for image, (message, following) in zip(in_memory + in_files, sent, strict=True):
        assert message.id and following in image
        try:
            kernels = kernels_in(message, following)
        except InputError:
            continue
        assert all(sum(kernel.shares.values()) == pytest.approx(1) for kernel in kernels)
