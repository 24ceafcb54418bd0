"""Which workloads are one program. A model is scored on a workload only with all of its family left out."""

import re

_KIN = {
    "2mm": "gemm",
    "3mm": "gemm",
    "dgemm": "gemm",
    "syrk": "gemm",
    "nnforward": "nn",
    "stream": "vectoradd",
    "bscholes": "blackscholes",
    "fdtd": "fdtd2d",
    "reduct": "reduction",
    "schmidt": "gramschmidt",
    "walsh": "fastwalshtransform",
}
_STEMS = ("vectoradd", "scalarprod", "scan", "convolution", "transpose", "sobel", "linearregression")
_PROGRAMS = {  # one program on several networks or molecules
    "amber": r"_(nve|npt)$",
    "cnn": r"^cnn_",
    "llm": r"^llm_",
    "transformer training": r"^(bloom|gpt3)[-_]",
    "vit": r"^vit_",
}
_VARIANT = re.compile(r"([-_@ x=]*(fp|int|input|size|n(?=[=\d]))?=?\d+p?|_(b|bf|s|ctx)\d+|_forward|_backward)+$")


def family(name: str) -> str:
    """One name for a program's variants, and for its namesakes in other suites: ``Sobel3`` is a ``sobel``."""
    name = name.lower()
    stem = next((stem for stem in _STEMS if stem in name), None)
    program = next((program for program, pattern in _PROGRAMS.items() if re.search(pattern, name)), None)
    return _KIN.get(name) or stem or program or _VARIANT.sub("", name) or name
