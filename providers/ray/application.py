"""Our replicas as one application of Ray Serve. It has no HTTP route: only our server, with its key, reaches it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llama_wizard.errors import MachineError, UserError
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.ray.cluster import LOGS, Share, places_for, share_of
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.ray.replica import Replica
from llama_wizard.units import counted

_FEWEST_IN_FLIGHT = 8
_SECONDS_BETWEEN_CHECKS = 2


@dataclass(frozen=True)
class Application:
    name: str
    handle: Any

    def running_replicas(self) -> int:
        status = serve.status().applications.get(self.name)
        deployments = status.deployments.values() if status else ()
        return sum(count for each in deployments for state, count in each.replica_states.items() if state == "RUNNING")


def deployment_options(config: RayConfig, share: Share) -> dict[str, Any]:
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": share.cpus, "num_gpus": share.gpus},
        # Ray's own five would starve a batch. Beyond a full one, some wait in the engine to take a place at once.
        "max_ongoing_requests": max(2 * config.max_batch_size, _FEWEST_IN_FLIGHT),
        "max_constructor_retry_count": 1,  # of the first start; a replica that has run is replaced without limit
        "health_check_period_s": _SECONDS_BETWEEN_CHECKS,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": 600,  # for the answers of a replica that autoscaling removes
        "logging_config": {"enable_access_log": False},
    }
    if config.most_replicas == config.replicas:
        return options | {"num_replicas": config.replicas}
    bounds = {"min_replicas": config.replicas, "max_replicas": config.most_replicas}
    return options | {"autoscaling_config": bounds | {"target_ongoing_requests": config.max_batch_size}}


def _checked_share(config: RayConfig, reporter: Reporter) -> Share:
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    share = share_of(config, nodes)
    if (places := places_for(share, nodes)) < config.most_replicas:
        each = f"{counted(share.cpus, 'CPU')} and {share.gpus:g} GPU{'s' * (share.gpus != 1)}"
        problem = f"Ray has room for {places} of {counted(config.most_replicas, 'replica')}, at {each} each."
        if not config.address:
            raise MachineError(problem, "Ask for fewer replicas, lower gpus_per_replica, or use device cpu.")
        reporter.warn(f"{problem} The others wait for the cluster to grow.")
    return share


def _pass_on(notes: Any, reporter: Reporter) -> None:
    for note in dict.fromkeys(notes.get_nowait_batch(notes.size())):
        if isinstance(note, UserError):
            raise note
        reporter.warn(note)


@contextmanager
def deployed(config: RayConfig, reporter: Reporter) -> Iterator[Application]:
    """Waits until every replica has loaded the model."""
    share, name = _checked_share(config, reporter), f"llama-wizard-{uuid.uuid4().hex[:8]}"
    engine = config.engine().model_dump(mode="json") | {"threads": share.threads, "device": share.device}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    notes = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    serve.start(proxy_location="Disabled")  # changes nothing where Serve runs already
    target = serve.deployment(Replica, **deployment_options(config, share)).bind(engine, notes)
    try:
        try:
            handle = serve.run(target, name=name, route_prefix=None)
        except RuntimeError as error:
            _pass_on(notes, reporter)
            cause = str(error).strip().rpartition("\n")[2][:300]
            raise UserError(f"A replica failed to start: {cause}", LOGS) from error
        _pass_on(notes, reporter)
        yield Application(name, handle)
    finally:
        if config.address:  # a private cluster ends as a whole
            with suppress(RayError, RuntimeError):
                serve.delete(name, _blocking=False)
