"""What every page has around its content: the style, plotly.js and the script that draws the plots."""

import base64
import gzip

from clfreq.core.errors import InputError
from clfreq.reports.figures import CHOICE, FAINT, GRID, INK, MODEL, READING

_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
_COLOURS = f"--ink:{INK}; --faint:{FAINT}; --grid:{GRID}; --model:{MODEL}; --choice:{CHOICE}; --reading:{READING}"
_STYLE = """
* { box-sizing: border-box }
body { font: 15px/1.45 system-ui, sans-serif; color: var(--ink); background: #f4f6f8; max-width: 1120px;
  margin: 0 auto; padding: 24px 20px 48px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 26px 0 8px } h3 { font-size: 15px; margin: 0 }
p { margin: 6px 0 } .quiet, th { color: #566270 } .small { font-size: 13px }
.warning { background: #fff3d6; border-left: 4px solid #d99a00; padding: 7px 12px; margin: 12px 0 }
.cards { display: grid; gap: 12px; margin: 12px 0 }
.cards { grid-template-columns: repeat(auto-fit, minmax(min(300px, 100%), 1fr)) }
.card { background: #fff; border: 1px solid #dde3e9; border-radius: 8px; padding: 12px 16px; min-width: 0;
  break-inside: avoid }
.card + .card.wide { margin-top: 12px } .scrolls { overflow-x: auto }
.value { font-size: 32px; font-weight: 650; line-height: 1.2 }
.basis { font-size: 12px; font-weight: 400; padding: 1px 8px; border-radius: 9px; white-space: nowrap;
  color: #4a4f57; background: #e9ebee }
.measured { color: #076645; background: #d9f3e8 } .predicted { color: #1f55a8; background: #e1ecfc }
.simulated { color: #7a5200; background: #ffe9b3 }
.timeline { height: 330px } .pareto { height: 240px }
.key span { margin-right: 16px; white-space: nowrap } .key b { font-size: 16px }
table { border-collapse: collapse; width: 100%; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: 5px 12px 5px 0; border-bottom: 1px solid var(--grid); overflow-wrap: normal }
th { font-weight: 500; vertical-align: bottom } tr:last-child td { border: 0 }
td:first-child { overflow-wrap: anywhere; min-width: 9em } .number { text-align: right; white-space: nowrap }
"""
_SCRIPT = """
(async () => {
  const packed = Uint8Array.from(atob(document.getElementById("library").textContent), c => c.charCodeAt(0));
  const source = new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"));
  const script = document.createElement("script");
  script.textContent = await new Response(source).text();
  document.head.append(script);
  script.remove();
  for (const plot of document.querySelectorAll("[data-figure]")) {
    const {data, layout} = JSON.parse(plot.dataset.figure);
    await Plotly.newPlot(plot, data, layout, {displayModeBar: false, responsive: true});
    await new Promise(resume => setTimeout(resume));
  }
  document.body.dataset.drawn = "all";
})();
"""


def _library() -> str:
    """Packed, since plotly.js alone is nearly 5 MB."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise InputError("a page needs plotly: pip install plotly") from None
    return base64.b64encode(gzip.compress(get_plotlyjs().encode(), compresslevel=4, mtime=0)).decode()


def around(content: str) -> str:
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><title>clfreq report</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<style>:root {{ {_COLOURS} }}{_STYLE}</style></head>
<body>
{content}
<noscript><p class="warning">The plots need JavaScript.</p></noscript>
<!-- plotly.js, copyright Plotly, Inc., under the MIT licence -->
<script id="library" type="application/octet-stream">{_library()}</script>
<script>{_SCRIPT}</script>
</body></html>
"""
