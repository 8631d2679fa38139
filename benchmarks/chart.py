"""A run, as an SVG bar chart: a row for each engine, and a panel for each measure."""

from collections.abc import Iterator
from html import escape

from benchmarks.names import ENGINES, REPORT_ORDER
from benchmarks.results import Results
from benchmarks.targets import PHASES

# Mid tones on no background, since a page's theme need not be the one that an image can detect.
_TEXT, _OURS, _PEER = "#767d87", "#2f81f7", "#9aa1ab"
_LABELS_WIDTH, _PANEL_WIDTH, _LONGEST_BAR = 215, 170, 110
_TOP, _ROW_HEIGHT, _BAR_HEIGHT = 76, 26, 16

# metric: title, unit, format
_PANELS = {
    **{metric: (phase, "tokens a second", "{:.1f}") for metric, phase in PHASES.items()},
    "kl": ("KL from float32", "lower is better", "{:.4f}"),
}


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {attributes}>{escape(content)}</text>'


def _panel(results: Results, metric: str, engines: list[str], left: int) -> Iterator[str]:
    title, unit, style = _PANELS[metric]
    yield _text(left, _TOP - 26, title, 'font-weight="600"')
    yield _text(left, _TOP - 10, unit, 'font-size="11"')
    values = [results.median(metric, engine) for engine in engines]
    largest = max(value or 0 for value in values) or 1
    for row, (engine, value) in enumerate(zip(engines, values, strict=True)):
        if value is not None:
            top, width = _TOP + row * _ROW_HEIGHT, max(1, _LONGEST_BAR * value / largest)
            colour = _OURS if ENGINES[engine].family == "ours" else _PEER
            yield f'<rect x="{left}" y="{top}" width="{width:.1f}" height="{_BAR_HEIGHT}" rx="2" fill="{colour}"/>'
            yield _text(left + width + 6, top + 13, style.format(value))


def svg(results: Results) -> str:
    metrics = [metric for metric in _PANELS if metric in results.samples]
    engines = [engine for engine in REPORT_ORDER if any(results.series(metric, engine) for metric in metrics)]
    width = _LABELS_WIDTH + _PANEL_WIDTH * max(len(metrics), 2)
    height = _TOP + _ROW_HEIGHT * len(engines)
    title = f"{results.model.rsplit('/', 1)[-1]} on {results.processor}, {results.threads} threads"
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" role="img"',
        f'font-family="system-ui, Helvetica, Arial, sans-serif" font-size="13" fill="{_TEXT}">',
        f"<title>{escape(title)}</title>",
        _text(4, 18, title, 'font-size="15" font-weight="600"'),
    ]
    for row, engine in enumerate(engines):
        baseline = _TOP + row * _ROW_HEIGHT + 13
        lines.append(_text(_LABELS_WIDTH - 10, baseline, results.label(engine), 'text-anchor="end"'))
    for at, metric in enumerate(metrics):
        lines += _panel(results, metric, engines, _LABELS_WIDTH + at * _PANEL_WIDTH)
    return "\n".join([*lines, "</svg>\n"])
