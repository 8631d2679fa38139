"""Runs llama-wizard beside Ollama, llama.cpp and transformers, and prints the comparison as Markdown."""

import argparse
import signal
import sys
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks import chart, report
from benchmarks.names import ENGINES, FP8, LLAMA_Q8, MEASURES, SMALL_MODEL
from benchmarks.processes import BenchmarkError, say
from benchmarks.results import Results
from llama_wizard import hardware, hub
from llama_wizard.errors import UserError


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="a Hub id (%(default)s)")
    add("--draft-model", default=SMALL_MODEL, help="a Hub id (%(default)s)")
    add("--threads", type=_positive, default=hardware.usable_threads())
    add("--rounds", type=_positive, default=3)
    add("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), metavar="E", help="of: %(choices)s")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, metavar="M", help="of: %(choices)s")
    add("--long-rounds", type=_positive, default=1, help="the rounds that include 3,000 tokens (%(default)s)")
    add("--long-engines", nargs="+", choices=ENGINES, default=[FP8, LLAMA_Q8], metavar="E", help="%(default)s")
    add("--flash-attention", choices=("auto", "on", "off"), default="auto", help="for the peers; auto tries both")
    add("--work-dir", type=Path, default=user_cache_path("llama-wizard-benchmarks"), help="%(default)s")
    add("--output", type=Path, help="where to save the raw samples (results.json in the work folder)")
    add("--render", type=Path, metavar="JSON", help="report saved samples, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="also draw a chart")
    return parser


def _measure(options: argparse.Namespace) -> Results:
    # These import torch, which --help and --render need not wait for.
    from benchmarks.engines.base import Setup
    from benchmarks.rounds import Comparison, Plan
    from benchmarks.workspace import Workspace

    workspace = Workspace(options.work_dir.resolve())
    workspace.root.mkdir(parents=True, exist_ok=True)
    setup = Setup(workspace, options.model, hub.fetch(options.model), options.threads)
    plan = Plan(
        engines=[name for name in ENGINES if name in options.engines],
        long_engines=options.long_engines,
        measures=options.measures,
        rounds=options.rounds,
        long_rounds=options.long_rounds,
        draft_model=options.draft_model,
        flash_attention={"on": True, "off": False}.get(options.flash_attention),
    )
    results = Results(options.model, hardware.processor_name(), options.threads)
    output = options.output or workspace.root / "results.json"
    Comparison(setup, plan, results).run(lambda: results.save(output))
    say(f"Saved the samples to {output}")
    return results


def main() -> int:
    options = _parser().parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # unwinds, and so stops the engines
    try:
        results = Results.load(options.render) if options.render else _measure(options)
        print(report.markdown(results))
        if options.chart:
            options.chart.write_text(chart.svg(results), "utf-8")
    except (BenchmarkError, UserError, OSError) as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
