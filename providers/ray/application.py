"""Our replicas as one application of Ray Serve. It has no HTTP route: only our server, with its key, reaches it."""

import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import ray
from ray import serve
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util import list_named_actors
from ray.util.queue import Queue
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from llama_wizard.errors import MachineError, UserError
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.ray.cluster import LOGS, Share, places_for, share_of
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.ray.replica import LOADING, Replica
from llama_wizard.units import counted

_FEWEST_IN_FLIGHT = 8
_SECONDS_BETWEEN_CHECKS = 2
_SECONDS_BETWEEN_POLLS = 0.25


def _running_in(status: Any) -> int:
    deployments = status.deployments.values()
    return sum(count for each in deployments for state, count in each.replica_states.items() if state == "RUNNING")


@dataclass
class Application:
    name: str
    handle: Any
    notes: Any
    starts: int = 0  # how many times a replica has begun to load, by the notes read so far
    _told: set[str] = field(default_factory=set)

    def running_replicas(self) -> int:
        status = serve.status().applications.get(self.name)
        return _running_in(status) if status else 0

    def new_notes(self) -> Iterator[str | UserError]:
        """The replicas' warnings and causes of failure, each once."""
        for note in self.notes.get_nowait_batch(self.notes.size()):
            if note is LOADING:
                self.starts += 1
            elif str(note) not in self._told:
                self._told.add(str(note))
                yield note


def deployment_options(config: RayConfig, share: Share) -> dict[str, Any]:
    options: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": share.cpus, "num_gpus": share.gpus},
        # Ray's default of 5 would never fill a batch. Extra requests wait in the engine, ready for a free place.
        "max_ongoing_requests": max(2 * config.max_batch_size, _FEWEST_IN_FLIGHT),
        "max_constructor_retry_count": 1,  # applies to the first start; a replica that has run is always replaced
        "health_check_period_s": _SECONDS_BETWEEN_CHECKS,
        "graceful_shutdown_wait_loop_s": 0.2,
        "graceful_shutdown_timeout_s": 600,  # for the answers of a replica that autoscaling removes
        "logging_config": {"enable_access_log": False},
    }
    if config.most_replicas == config.replicas:
        return options | {"num_replicas": config.replicas}
    bounds = {"min_replicas": config.replicas, "max_replicas": config.most_replicas}
    return options | {"autoscaling_config": bounds | {"target_ongoing_requests": config.max_batch_size}}


def _checked_places(config: RayConfig, share: Share, nodes: list[dict[str, float]], reporter: Reporter) -> int:
    if (places := places_for(share, nodes)) < config.most_replicas:
        each = f"{counted(share.cpus, 'CPU')} and {share.gpus:g} GPU{'s' * (share.gpus != 1)}"
        problem = f"Ray has room for {places} of {counted(config.most_replicas, 'replica')}, at {each} each."
        if not config.address:
            raise MachineError(problem, "Ask for fewer replicas, lower gpus_per_replica, or use device cpu.")
        reporter.warn(f"{problem} {'The others wait' if places else 'The server waits'} for the cluster to grow.")
    return places


def _wait_until_loaded(application: Application, wanted: int, deployed: int, reporter: Reporter) -> None:
    """Ray's own wait would never end if one replica runs while another keeps failing, or finds no room."""
    while True:
        status = serve.status().applications[application.name]
        for note in application.new_notes():
            if isinstance(note, UserError):
                raise note
            reporter.warn(note)
        if status.status == "DEPLOY_FAILED":
            said = next((each.message for each in status.deployments.values() if each.message), status.message)
            cause = said.strip().rpartition("\n")[2][:300]
            raise UserError(f"A replica failed to start: {cause}", LOGS)
        if _running_in(status) >= wanted:
            return
        if application.starts > deployed:
            raise UserError("A replica stopped while it loaded, as happens when memory runs out.", LOGS)
        time.sleep(_SECONDS_BETWEEN_POLLS)


def _withdraw(name: str, has_started_serve: bool) -> None:
    """We start Serve without HTTP proxies. Left running, it would leave the next application without them too."""
    with suppress(RayError, RuntimeError):
        if has_started_serve and serve.status().applications.keys() <= {name}:
            serve.shutdown()
        else:
            serve.delete(name, _blocking=False)


@contextmanager
def deployed(config: RayConfig, reporter: Reporter) -> Iterator[Application]:
    """Waits until every replica that has room has loaded the model."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    share, name = share_of(config, nodes), f"llama-wizard-{uuid.uuid4().hex[:8]}"
    if config.address:  # other jobs may hold resources, and Ray does not list one that is used up
        nodes = list(available_resources_per_node().values())
    places = _checked_places(config, share, nodes, reporter)
    engine = config.engine().model_dump(mode="json") | {"threads": share.threads, "device": share.device}
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    notes = Queue(actor_options={"num_cpus": 0, "scheduling_strategy": here})
    has_serve = any(actor["namespace"] == "serve" for actor in list_named_actors(all_namespaces=True))
    serve.start(proxy_location="Disabled")  # changes nothing where Serve runs already
    target = serve.deployment(Replica, **deployment_options(config, share)).bind(engine, notes)
    try:
        [handle] = serve.run_many([serve.RunTarget(target, name, None)], wait_for_applications_running=False)
        application = Application(name, handle, notes)
        _wait_until_loaded(application, min(config.replicas, max(places, 1)), config.replicas, reporter)
        yield application
    finally:
        if config.address:  # a private cluster ends as a whole
            _withdraw(name, not has_serve)
