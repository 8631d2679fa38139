"""A model repository for Triton Inference Server."""

from pathlib import Path

from llama_wizard.distributions.build import own_package
from llama_wizard.distributions.build.builder import write_files
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.export.formats import whole_folder
from llama_wizard.distributions.triton.tensors import INPUTS, OUTPUTS, SETTINGS_FILE, Tensor
from llama_wizard.distributions.yaml_file import to_yaml
from llama_wizard.errors import BadInputError
from llama_wizard.server.triton.routes import MODEL_VERSION

SOURCE_FOLDER = "llama-wizard"

_MODEL_PY = f'''\
"""Triton's entry point. It serves the {SETTINGS_FILE} beside this file with llama-wizard's engine."""

from llama_wizard.distributions.triton.backend import TritonPythonModel

__all__ = ["TritonPythonModel"]
'''


def _section(title: str, tensors: dict[str, Tensor], optional: set[str]) -> str:
    rows = [
        f'  {{ name: "{name}", data_type: TYPE_{tensor.type}, dims: [ {-1 if tensor.is_list else 1} ]'
        f"{', optional: true' if name in optional else ''} }}"
        for name, tensor in tensors.items()
    ]
    return "\n".join([f"{title} [", ",\n".join(rows), "]"])


def config_text(name: str) -> str:
    """A distribution's name holds nothing that needs escaping."""
    parts = [
        f'name: "{name}"\nbackend: "python"',
        "# The engine batches requests by itself, up to the distribution's max_batch_size.\nmax_batch_size: 0",
        "# One request gets a stream of responses.\nmodel_transaction_policy { decoupled: true }",
        "# One engine, which chooses its own devices.\ninstance_group [ { count: 1, kind: KIND_MODEL } ]",
        _section("input", INPUTS, INPUTS.keys() - {"text_input"}),
        _section("output", OUTPUTS, set()),
    ]
    return "\n\n".join(parts) + "\n"


def export_triton(distribution: Distribution, output: Path) -> Path:
    """Returns the folder from which Triton's Python installs this llama-wizard."""
    if (kind := distribution.provider.type) != "reference":
        problem = f"A Triton repository runs the bundled engine, and the provider of {distribution.name} is {kind}."
        raise BadInputError(problem, "Add `--provider reference`.")
    name = distribution.name
    settings = to_yaml(Distribution(name=name, provider=distribution.provider))
    with whole_folder(output) as folder:
        version = folder / name / MODEL_VERSION
        own_package.write_sources(version / SOURCE_FOLDER)
        write_files(version.parent, {"config.pbtxt": config_text(name)})
        write_files(version, {"model.py": _MODEL_PY, SETTINGS_FILE: settings})
    return output / name / MODEL_VERSION / SOURCE_FOLDER
