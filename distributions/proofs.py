"""Which settings of a distribution are known to work, so that a failed install can put them back."""

from contextlib import suppress

from llama_wizard.distributions import store
from llama_wizard.distributions.config import Distribution, from_record
from llama_wizard.errors import UserError
from llama_wizard.files import read_record, write_record


def record(distribution: Distribution, product: str | None) -> None:
    """`product` is the digest of the llama-wizard that installed it, or None if it was only seen to run."""
    fields = {"distribution": distribution.model_dump(mode="json"), "product": product}
    write_record(store.folder_of(distribution.name) / store.PROOF, fields)


def has_worked(distribution: Distribution, product: str | None = None) -> bool:
    """With `product`, only an install by that llama-wizard counts."""
    proof = read_record(store.folder_of(distribution.name) / store.PROOF)
    return from_record(proof.get("distribution")) == distribution and product in (None, proof.get("product"))


def note_that_it_runs(distribution: Distribution) -> None:
    """For saved settings that no install has tried: those edited by hand, or saved with --no-download."""
    with suppress(UserError):
        if store.exists(distribution.name) and not has_worked(distribution) and store.holds(distribution):
            record(distribution, None)
