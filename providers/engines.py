"""Which providers run the bundled engine, and so can be planned. Sharing its fields, as vllm does, is not enough."""

from llama_wizard.providers.protocol import ProviderConfig
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.needs import Replicas


def engine_of(config: ProviderConfig) -> ReferenceConfig | None:
    """For ray, the settings of one replica."""
    if isinstance(config, RayConfig):
        return config.engine()
    return config if type(config) is ReferenceConfig else None


def engine_here(config: ProviderConfig) -> ReferenceConfig | None:
    """None also for one that runs on a cluster's nodes."""
    return None if isinstance(config, RayConfig) and config.address else engine_of(config)


def replicas_of(config: ProviderConfig) -> Replicas | None:
    """Those to plan for: on a running cluster, one."""
    if not isinstance(config, RayConfig):
        return None
    return Replicas(1 if config.address else config.most_replicas, config.gpus_per_replica, not config.address)
