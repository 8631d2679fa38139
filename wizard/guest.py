"""What runs inside a distribution's environment, or in the background: `llama` with one job, given in a variable."""

import json
import os
import signal
import sys
import threading

from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run.launching import JOB_VARIABLE
from llama_wizard.providers.coercion import coerce
from llama_wizard.wizard import cli


def _end_with_input() -> None:
    while os.read(0, 1024):
        pass
    os._exit(0)


def do_job() -> None:
    job = json.loads(os.environ.pop(JOB_VARIABLE))
    # A container's first process ignores the signals that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    if job["tied"]:
        threading.Thread(target=_end_with_input, daemon=True).start()
    distribution = coerce(Distribution, job["distribution"])
    if "bench" in job:
        from llama_wizard.wizard.actions.benchmark import run_benchmark

        run_benchmark(distribution, **job["bench"])
    else:
        from llama_wizard.wizard.actions.serving import serve_here

        serve_here(distribution, is_recorded=False)


if __name__ == "__main__":
    cli.app.command("job")(do_job)
    sys.argv[1:] = ["job"]
    cli.main()
