"""Times one prediction and one choice on the largest known clock table: ``python benchmarks/prediction.py``."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from clfreq.core.features import shares
from clfreq.core.policy import Policy
from clfreq.gpu import catalog
from clfreq.model import library, pareto
from clfreq.model.evidence import Evidence, Observation, Work
from clfreq.system import terminal


def median_ms(call: Callable[[], object], repeats: int = 300) -> str:
    times = []
    for _ in range(repeats):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return f"{statistics.median(times) * 1e3:.2f}"


def main() -> None:
    table = max(map(catalog.named, catalog.names()), key=lambda table: len(table.pairs))
    model, paper = library.find(table), library.find(table, "paper")
    static = Evidence(shares({"gl_access": 2, "float_add": 8, "int_add": 3}), 0.0)
    launch = replace(static, work=Work(1e8, 1e9, int_ops=3e8, global_ops=2.5e7, items=1e7))
    rows = [
        ("first prediction for a GPU", median_ms(lambda: model.predict(static, replace(table)), 5)),
        ("the paper's model", median_ms(partial(paper.predict, static, table))),
        ("shares", median_ms(partial(model.predict, static, table))),
        ("shares and launch", median_ms(partial(model.predict, launch, table))),
    ]
    for count, distinct in ((3, 3), (48, 12), (48, 48)):
        pairs = table.pairs[: -4 * distinct : -4] * (count // distinct)
        seen = [Observation(pair, 1e3 / pair.core_mhz, 20 + pair.core_mhz / 70) for pair in pairs]
        update = partial(model.predict, replace(launch, observations=seen), table)
        rows.append((f"and {count} measurements at {distinct} clock pairs", median_ms(update)))
    rows.append(("a policy's choice", median_ms(partial(pareto.choose, model.predict(launch, table), Policy()))))
    print(f"Measured processor time, {table.name}, {len(table.pairs)} clock pairs")
    print(terminal.table(("step", ">median ms"), rows))


if __name__ == "__main__":
    main()
