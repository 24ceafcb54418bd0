"""AES: 128-bit encryption in ECB mode, under the example key of FIPS 197. The size is the blocks."""

from typing import Any

import numpy as np

SIZES = (1 << 22, 1 << 23, 1 << 24)


def _doubled(value: Any) -> Any:
    """In AES's field."""
    return (value << 1 & 255) ^ (value >> 7) * 27


def _substitutes() -> Any:
    powers = [1]
    for _ in range(254):
        powers.append(powers[-1] ^ _doubled(powers[-1]))
    inverse = np.zeros(256, int)
    inverse[powers] = [powers[-i] for i in range(255)]
    spread = inverse ^ inverse << 1 ^ inverse << 2 ^ inverse << 3 ^ inverse << 4
    return ((spread ^ spread >> 8 ^ 0x63) & 255).astype(np.uint8)


def _round_keys(key: Any) -> Any:
    words, box, constant = list(key.reshape(4, 4)), _substitutes(), 1
    while len(words) < 44:
        word = words[-1]
        if len(words) % 4 == 0:
            word, constant = box[np.roll(word, -1)] ^ np.array([constant, 0, 0, 0], np.uint8), _doubled(constant)
        words.append(words[-4] ^ word)
    return np.reshape(words, (11, 4, 4))


def prepare(size: int) -> tuple[tuple[int, ...], list[Any]]:
    text, box = np.random.default_rng(0).integers(0, 256, (size, 4, 4), np.uint8), _substitutes()
    table = np.stack([_doubled(box), box, box, _doubled(box) ^ box], axis=1)
    return (size,), [np.zeros_like(text), text, _round_keys(np.arange(16, dtype=np.uint8)), table]


def reference(text: Any, keys: Any, table: Any) -> Any:
    state, box = text ^ keys[0], _substitutes()  # by block, column and row
    for number in range(1, 11):
        state = np.stack([np.roll(box[state[:, :, row]], -row, axis=1) for row in range(4)], axis=2)
        if number < 10:
            b, c, d = (np.roll(state, -by, axis=2) for by in (1, 2, 3))
            state = _doubled(state ^ b) ^ b ^ c ^ d
        state ^= keys[number]
    return state
