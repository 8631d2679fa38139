"""Chooses the sizes that a distribution leaves open: its context and, for a server, its batch."""

from contextlib import suppress

from llama_wizard.distributions.config import Distribution
from llama_wizard.errors import UserError
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.kernels.machine import this_machine
from llama_wizard.providers.reference.planner.plan import Planner

LONGEST_CONTEXT = 32 * 1024
SERVER_BATCH = 4
_COMFORTABLE_SHARE = 0.7  # of the free memory


def _with_context(config: ReferenceConfig, planner: Planner) -> ReferenceConfig:
    """Halves the longest until it fits comfortably. It never goes below the engine's own default."""
    if config.max_seq_len:
        return config
    spec = planner.facts_of(config.model, config.revision).spec
    length = min(LONGEST_CONTEXT, spec.short_context, config.kv_cache_tokens or LONGEST_CONTEXT)
    while length > config.length_for(spec):
        longer = config.model_copy(update={"max_seq_len": length})
        if planner.plan(longer).fullest.share <= _COMFORTABLE_SHARE:
            return longer
        length //= 2
    return config


def _with_batch(config: ReferenceConfig, planner: Planner) -> ReferenceConfig:
    """Four requests share one cache. It holds one whole context, or up to four short ones."""
    length = config.length_for(planner.facts_of(config.model, config.revision).spec)
    roomy = max(length, min(SERVER_BATCH * length, LONGEST_CONTEXT))
    for tokens, share in ((roomy, _COMFORTABLE_SHARE), (length, 1)):
        changes = {"max_batch_size": SERVER_BATCH, "kv_cache_tokens": config.kv_cache_tokens or tokens}
        batched = config.model_copy(update=changes)
        if planner.plan(batched).fullest.share <= share:
            return batched
    return config


def is_this_release(distribution: Distribution) -> bool:
    """Whether the llama-wizard that will run it is this one, or may lack newer settings."""
    if distribution.environment.type == "current":
        return True
    from llama_wizard.distributions.build import environments, own_package

    build = environments.current(distribution.name)
    return build is None or build.product == own_package.digest()


def sized(
    distribution: Distribution, serves: bool = False, planner: Planner | None = None, is_on_disk: bool = False
) -> Distribution:
    """Only for the bundled engine. A model that can't be planned stays as it is, and loading it then says why.

    With `is_on_disk`, the files that are there must do, and the Hub is not asked for more.
    """
    config = distribution.provider
    if not isinstance(config, ReferenceConfig):
        return distribution
    wants_batch = serves and not config.has_batch_size and is_this_release(distribution)
    if config.max_seq_len and not wants_batch:
        return distribution
    with suppress(UserError):
        task = config.task if is_on_disk else config.encoder()  # on a first start, only its downloaded config tells
        if task:
            return distribution
        planner = planner or Planner(this_machine(uses_our_torch=distribution.environment.type == "current"))
        config = _with_context(config, planner)
        if wants_batch:
            config = _with_batch(config, planner)
    return distribution.model_copy(update={"provider": config})
