"""What runs inside a distribution's environment, or in the background: `llama` with one job, given in a variable."""

import json
import os
import signal
import sys
import threading
import time

from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.run import logs
from llama_wizard.distributions.run.servers import JOB_VARIABLE
from llama_wizard.providers.coercion import coerce
from llama_wizard.wizard import cli

_CLEAN_UP_SECONDS = 5


def _end_with_input() -> None:
    """Our input closes when the parent ends, even by SIGKILL. We then clean up, but wait for no long answer."""
    while os.read(0, 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_CLEAN_UP_SECONDS)
    os._exit(0)


def do_job() -> None:
    job = json.loads(os.environ.pop(JOB_VARIABLE))
    logs.take_over()
    if job["tied"]:
        threading.Thread(target=_end_with_input, daemon=True).start()
    distribution = coerce(Distribution, job["distribution"])
    if "quantizations" in job.get("bench", ()):
        from llama_wizard.wizard.actions.comparing import compare

        compare(distribution, **job["bench"])
    elif "bench" in job:
        from llama_wizard.wizard.actions.benchmark import run_benchmark

        run_benchmark(distribution, **job["bench"])
    else:
        from llama_wizard.wizard.actions.serving import serve_here

        serve_here(distribution, origin=None)


if __name__ == "__main__":
    cli.COMMANDS["job"] = do_job
    sys.argv[1:] = ["job"]
    cli.main()
