"""python frameworks.py PROGRAM: steps of PyTorch, JAX or CuPy, in the number that each line of input orders.

An order is a kind of step and a count. The answer is a line of JSON: for each step when it began, when all was enqueued
and when it was over, and a digest of the results so far.
"""

from __future__ import annotations

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

Step = Callable[[], Callable[[], Any]]  # enqueues its work, and returns what waits for the result
WORDS, WIDTH, HEADS, LAYERS = 8192, 768, 12, 12


def _transformer() -> Any:
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.before, self.mix, self.merge = (
                nn.LayerNorm(WIDTH),
                nn.Linear(WIDTH, 3 * WIDTH),
                nn.Linear(WIDTH, WIDTH),
            )
            wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
            self.feed = nn.Sequential(nn.LayerNorm(WIDTH), *wide)

        def forward(self, x: Any, past: Any = None) -> Any:
            query, key, value = self.mix(self.before(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            if past is not None:
                past[0, :, :, -1:], past[1, :, :, -1:] = key, value
                key, value = past
            seen = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=past is None)
            x = x + self.merge(seen.transpose(1, 2).flatten(2))
            return x + self.feed(x)

    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    blocks = (Block() for _ in range(LAYERS))
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *blocks, nn.Linear(WIDTH, WORDS)).cuda()


def training(is_compiled: bool) -> dict[str, Step]:
    model = _transformer()
    import torch

    optimiser = torch.optim.AdamW(model.parameters(), 1e-4)
    text = torch.randint(WORDS, (16, 1025), device="cuda")
    forward = torch.compile(model) if is_compiled else model

    def loss() -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return torch.nn.functional.cross_entropy(forward(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten())

    def step() -> Callable[[], Any]:
        optimiser.zero_grad()
        (found := loss()).backward()
        optimiser.step()
        return found.item

    def evaluate() -> Callable[[], Any]:
        with torch.no_grad():
            return loss().item

    return {"step": step, "evaluate": evaluate}


def decoding(as_graph: bool) -> dict[str, Step]:
    embed, *blocks, choose = _transformer().bfloat16().requires_grad_(False)
    import torch

    word = torch.zeros((8, 1), dtype=torch.long, device="cuda")
    pasts = torch.randn((LAYERS, 2, 8, HEADS, 1024, WIDTH // HEADS), dtype=torch.bfloat16, device="cuda")

    def decode() -> None:
        x = embed(word)
        for block, past in zip(blocks, pasts, strict=True):
            x = block(x, past)
        word.copy_(choose(x).argmax(2))

    decode()
    if as_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            decode()

    def step() -> Callable[[], Any]:
        graph.replay() if as_graph else decode()
        return word.tolist

    return {"step": step}


def jax_network() -> dict[str, Step]:
    os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "XLA_FLAGS": "--xla_gpu_autotune_level=0"}
    import jax

    random = np.random.default_rng(0)
    weights = [jax.device_put(random.standard_normal((2048, 2048), np.float32) / 45) for _ in range(8)]
    inputs = jax.device_put(random.standard_normal((8192, 2048), np.float32))

    def loss(weights: list[Any], x: Any) -> Any:
        for layer in weights:
            x = jax.nn.gelu(x @ layer)
        return (x**2).mean()

    @jax.jit
    def descend(weights: list[Any], x: Any) -> tuple[Any, list[Any]]:
        found, slopes = jax.value_and_grad(loss)(weights, x)
        return found, [layer - 0.01 * slope for layer, slope in zip(weights, slopes, strict=True)]

    def step() -> Callable[[], Any]:
        found, weights[:] = descend(weights, inputs)
        return found.item

    return {"step": step}


def cupy_diffusion() -> dict[str, Step]:
    import cupy

    heat = cupy.asarray(np.random.default_rng(0).random((4096, 4096), np.float32))

    def step() -> Callable[[], Any]:
        for _ in range(10):
            heat[1:-1, 1:-1] = (heat[:-2, 1:-1] + heat[2:, 1:-1] + heat[1:-1, :-2] + heat[1:-1, 2:]) / 4
        return abs(cupy.fft.rfft2(heat)).sum().item

    return {"step": step}


PROGRAMS: dict[str, Callable[[], dict[str, Step]]] = {
    "training": partial(training, False),
    "compiled": partial(training, True),
    "decoding": partial(decoding, False),
    "graph": partial(decoding, True),
    "jax": jax_network,
    "cupy": cupy_diffusion,
}


def main() -> None:
    steps, digest = PROGRAMS[sys.argv[1]](), hashlib.sha256()
    for order in sys.stdin:
        kind, count = order.split()
        times_s = []
        for _ in range(int(count)):
            began_s, result, enqueued_s = time.monotonic(), steps[kind](), time.monotonic()
            digest.update(repr(result()).encode())
            times_s.append((began_s, enqueued_s, time.monotonic()))
        print(json.dumps({"times_s": times_s, "digest": digest.hexdigest()}), flush=True)


if __name__ == "__main__":
    main()
