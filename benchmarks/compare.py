"""Runs llama-wizard beside Ollama, llama.cpp, any llama-bench and transformers, and reports in Markdown."""

import argparse
import os
import signal
import sys
from pathlib import Path

from platformdirs import user_cache_path

from benchmarks import chart, report
from benchmarks.names import BENCH_Q8, ENGINES, FP8, LLAMA_Q8, MEASURES, SMALL_MODEL
from benchmarks.processes import BenchmarkError, say
from benchmarks.results import Results
from llama_wizard import hardware, hub
from llama_wizard.errors import UserError
from llama_wizard.model_names import resolve_model
from llama_wizard.providers.reference.kernels.cpu import library


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", help="any name that `llama run` takes (%(default)s)")
    add("--draft-model", default=SMALL_MODEL, help="a Hub id (%(default)s)")
    add("--threads", type=_positive, default=hardware.usable_threads())
    add("--rounds", type=_positive, default=3)
    add("--engines", nargs="+", choices=ENGINES, metavar="E", help="of: %(choices)s (all)")
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES, metavar="M", help="of: %(choices)s")
    add("--long-rounds", type=_positive, default=1, help="the rounds that include 3,000 tokens (%(default)s)")
    add(
        "--long-engines", nargs="+", choices=ENGINES, default=[FP8, BENCH_Q8, LLAMA_Q8], metavar="E", help="%(default)s"
    )
    add("--flash-attention", choices=("auto", "on", "off"), default="auto", help="for the peers; auto tries both")
    add("--llama-bench", type=Path, metavar="PATH", help="a further peer, whose engines are bench-q8 and bench-q4")
    add("--llama-bench-name", default="llama-bench", metavar="NAME", help="what the report calls that peer")
    add("--kernel", help="force one of our CPU kernels, such as avx2")
    add("--work-dir", type=Path, default=user_cache_path("llama-wizard-benchmarks"), help="%(default)s")
    add("--output", type=Path, help="where to save the raw samples (results.json in the work folder)")
    add("--render", type=Path, metavar="JSON", help="report saved samples, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="also draw a chart")
    return parser


def _engines(options: argparse.Namespace) -> list[str]:
    """In running order."""
    available = [name for name, each in ENGINES.items() if options.llama_bench or each.family != "llama-bench"]
    if missing := [name for name in options.engines or () if name not in available]:
        raise BenchmarkError(f"{missing[0]} needs a program. Add `--llama-bench PATH`.")
    return [name for name in available if name in (options.engines or available)]


def _measure(options: argparse.Namespace) -> Results:
    engines, model = _engines(options), resolve_model(options.model)
    # These import torch, which --help and --render need not wait for.
    from benchmarks.engines.base import Setup
    from benchmarks.rounds import Comparison, Plan
    from benchmarks.workspace import Workspace

    workspace = Workspace(options.work_dir.resolve())
    workspace.root.mkdir(parents=True, exist_ok=True)
    setup = Setup(workspace, model, hub.fetch(model), options.threads)
    plan = Plan(
        engines=engines,
        long_engines=options.long_engines,
        measures=options.measures,
        rounds=options.rounds,
        long_rounds=options.long_rounds,
        draft_model=options.draft_model,
        flash_attention={"on": True, "off": False}.get(options.flash_attention),
        llama_bench=options.llama_bench and options.llama_bench.resolve(),
    )
    results = Results(model, hardware.processor_name(), options.threads, llama_bench_name=options.llama_bench_name)
    if options.kernel:
        os.environ[library.ISA_VARIABLE] = options.kernel
    results.notes.append(f"llama-wizard's kernel is {library.choose_isa()}.")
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
