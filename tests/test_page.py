"""The HTML report, as a browser draws it."""

import json
import os
import re
import shutil
from html.parser import HTMLParser

import pytest
from support import CLFREQ, program, run
from test_report import LEAST, rank, sample, write

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH: apt-get install chromium")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --disable-dev-shm-usage --enable-logging=stderr --virtual-time-budget=600000""".split()


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        if self.lasttag not in ("script", "style"):
            self.texts.append((self.lasttag, text))

    @property
    def text(self):
        return " ".join(" ".join(text for _, text in self.texts).split())

    def having(self, name):
        return [attributes for _, attributes in self.tags if name in attributes.get("class", "").split()]

    def figures(self, kind):
        return [json.loads(plot["data-figure"]) for plot in self.having(kind)]


def page_of(folder, *reports):
    run([*CLFREQ, "report", *write(folder, *reports), "--output", folder / "report.html"])
    return folder / "report.html"


def test_a_guessed_loop_bound_stands_beside_the_features(tmp_path):
    report = sample()
    report["kernels"][0]["guessed_bounds"] = {"data in memory": 16}
    assert Document(page_of(tmp_path, report).read_text()).text.count("Guessed loop bounds: data in memory = 16") == 1


def browse(page):
    flags = [*FLAGS, "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={page.parent / 'browser'}"]
    done = run([CHROMIUM, *flags, *["--no-sandbox"] * (os.geteuid() == 0), "--dump-dom", page.as_uri()])
    assert not re.findall(r":CONSOLE.*", done.stderr)  # where a script's errors, and any refused request, would be
    document = Document(done.stdout)
    assert dict(document.tags)["body"] == {"data-drawn": "all"}
    return document


@needs_browser
def test_a_run_writes_a_page_that_draws(tmp_path, gpu):
    command = program(tmp_path, "for name in ['stream', 'spin'] * 5: launch(name).wait()")
    run([*CLFREQ, "run", "--report", tmp_path / "run.html", "--", *command], CLFREQ_SWITCH="launch")
    document = browse(tmp_path / "run.html")
    order = ["SIMULATED", "Energy used", "Energy saved", "Slowdown", "power, W", "energy against stock"]
    assert sorted(order, key=document.text.index) == order
    assert len(document.having("js-plotly-plot")) == 3 and len(document.having("point")) > 40
    assert document.having("predicted") and not document.having("measured")
    assert not [attributes for _, attributes in document.tags if attributes.get("src") or attributes.get("href")]


@needs_browser
def test_markup_in_names_stays_text(tmp_path):
    report, name = sample(), "</script><i>'\"&amp;<a href=x>%{x}</a>"
    report["notes"], report["policy"] = [name], name
    for entry in [*report["kernels"], *report["gpus"]]:
        entry |= {"name": name, "reason": name, "uuid": name, "features": {"<i>": 1}}
    report["gpus"][0]["timeline"] = [[*row[:4], name] for row in report["gpus"][0]["timeline"]]
    document = browse(page_of(tmp_path, report))
    assert not {"i", "a"} & {tag for tag, _ in document.tags}
    assert {"h3", "td", "p", "text"} <= {tag for tag, text in document.texts if text == name}  # text is the legend's


def test_the_plots_hold_the_figures_of_the_report(tmp_path):
    report = sample()
    document = Document(page_of(tmp_path, report).read_text())
    marked = []
    for figure in document.figures("pareto"):
        (choice,) = (trace for trace in figure["data"] if trace["name"] == "choice")
        marked.append((*choice["text"], round(1 - choice["y"][0], 2)))
    assert sorted(marked) == sorted(
        ("{core_mhz}/{mem_mhz} MHz".format(**kernel["choice"]), round(kernel["saving"]["share"], 2))
        for kernel in report["kernels"]
    )
    traces = {trace["name"]: trace for trace in document.figures("timeline")[0]["data"]}
    assert traces["core clock"]["y"] == [row[1] for row in report["gpus"][0]["timeline"]]
    assert {kernel["name"] for kernel in report["kernels"]} < set(traces)


def test_a_large_job_makes_a_small_page(tmp_path):
    report = rank(0)
    gpu, kernel = report["gpus"][0], report["kernels"][0]
    timeline = [[n / 7, 300 + n % 999, 877 + n % 2, n / 13, f"kernel {n % 50}"] for n in range(2000)]
    report["gpus"] = [gpu | {"uuid": f"GPU-{n}", "timeline": timeline * (n < 12)} for n in range(1000)]
    report["kernels"] = [kernel | {"name": f"{'<' * 300}{n}", "launches": 1000} for n in range(1000)]
    page = page_of(tmp_path, report)
    assert page.stat().st_size <= 5_000_000
    text = Document(page.read_text()).text
    assert "1,000,000 launches" in text and "0.278 kWh in 10 s on 1,000 GPUs" in text and "800 more" in text


@pytest.mark.parametrize(("report", "words"), [(LEAST, "900/877"), (LEAST | {"gpus": [], "kernels": []}, "No kernel")])
def test_a_page_needs_only_the_least_keys(tmp_path, report, words):
    assert words in Document(page_of(tmp_path, report).read_text()).text
