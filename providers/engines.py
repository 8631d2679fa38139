"""Which providers run the bundled engine, and so can be planned."""

from llama_wizard.providers.protocol import ProviderConfig
from llama_wizard.providers.ray.config import RayConfig
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.planner.needs import Replicas


def task_of(config: ProviderConfig) -> str | None:
    """Whether its model embeds or reranks. None for one that generates text, or that runs elsewhere."""
    return config.task if isinstance(config, ReferenceConfig) else None


def engine_of(config: ProviderConfig) -> ReferenceConfig | None:
    """The bundled engine's settings, or None if it is not used. For ray, those of one replica."""
    if isinstance(config, RayConfig):
        return config.engine()
    return config if isinstance(config, ReferenceConfig) and not config.task else None


def engine_here(config: ProviderConfig) -> ReferenceConfig | None:
    """As `engine_of`, but None if the engine runs on a cluster's nodes and not on this machine."""
    return None if isinstance(config, RayConfig) and config.address else engine_of(config)


def replicas_of(config: ProviderConfig) -> Replicas | None:
    """The replicas to plan for. On an existing cluster each has a node's memory, so only one is planned."""
    if not isinstance(config, RayConfig):
        return None
    return Replicas(1 if config.address else config.most_replicas, config.gpus_per_replica, not config.address)
