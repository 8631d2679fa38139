"""`llama quantize`, from the provider's config to the folder and its report."""

import functools
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

import torch
from tokenizers import Tokenizer

from llama_wizard import hardware, hub
from llama_wizard.checkpoint.gguf_tensors import is_gguf_view
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.providers.protocol import Reporter
from llama_wizard.providers.reference.assembly import engine_settings, fetch_checked
from llama_wizard.providers.reference.config import ReferenceConfig
from llama_wizard.providers.reference.formats.opened import Checkpoint
from llama_wizard.providers.reference.kernels.machine import find_device
from llama_wizard.providers.reference.loading.threads import loading_threads
from llama_wizard.providers.reference.quantizer import calibration, quality
from llama_wizard.providers.reference.quantizer.output_folder import building, check_output
from llama_wizard.providers.reference.quantizer.recipe import Recipe
from llama_wizard.providers.reference.quantizer.selection import Selection, select_layers
from llama_wizard.providers.reference.quantizer.writer import Writer
from llama_wizard.providers.reference.text.tokenizer import load_tokenizer
from llama_wizard.text_files import TextFiles


@dataclass(frozen=True, kw_only=True)
class Written:
    """The figures that `llama quantize` reports."""

    source_bytes: int
    output_bytes: int
    quantized_layers: int
    skipped_layers: int
    calibration_tokens: int


def _tokens(tokenizer: Tokenizer, text: str, vocab_size: int) -> tuple[list[int], list[int]]:
    """What the tokenizer starts every text with, and the text's own tokens."""
    parts = tokenizer.encode("").ids[:1], tokenizer.encode(text, add_special_tokens=False).ids
    opening, tokens = ([token for token in part if token < vocab_size] for part in parts)
    return opening, tokens


def _samples(checkpoint: Checkpoint, tokenizer: Tokenizer, text: str, reporter: Reporter) -> list[list[int]]:
    opening, tokens = _tokens(tokenizer, text, checkpoint.spec.vocab_size)
    if not tokens:
        raise BadInputError("The calibration file has no text.", "Give text like that which the model will see.")
    if len(tokens) < calibration.FEWEST_TOKENS:
        reporter.warn(f"The calibration text has only {len(tokens)} tokens, so the result may suit other texts poorly.")
    return calibration.samples_of(tokens, opening, checkpoint.spec.context)


def _check_reach(checkpoint: Checkpoint, recipe: Recipe, selection: Selection, reporter: Reporter) -> None:
    """Calibration does not see the inputs of every matrix."""
    unseen = calibration.unseen(checkpoint, [matrix for matrix, _ in selection.chosen.values()])
    if unseen and recipe.static_activations:
        raise BadInputError(
            f"Static scales can't be measured for experts, or for layers outside the decoder's: {unseen[0].name}.",
            "Leave out --calibration, or use `--quantization fp8_block`, whose activation scales are dynamic.",
        )
    if unseen and recipe.feeds_errors_back:
        reporter.warn(f"Calibration does not reach experts, so some layers are rounded without it: {unseen[0].name}.")


def _source_folders(checkpoint: Checkpoint) -> list[Path]:
    """Meta's files may lie in original/ or beside the folder, and any file may be a link to elsewhere."""
    files = [*checkpoint.files, *checkpoint.folder.iterdir(), *TextFiles(checkpoint.folder).vocabulary.values()]
    return [place.parent for file in files if file.exists() for place in (file, file.resolve())]


def _warn_of_other_programs(checkpoint: Checkpoint, reporter: Reporter) -> None:
    """Warns of what the output will lack in other programs, though our engine runs it rightly."""
    folder = checkpoint.folder
    if "vision_config" in checkpoint.config and not any(folder.glob("*processor_config.json")):
        reporter.warn(f"{folder} has no preprocessor_config.json. Copy the model's into the output for other programs.")
    if not checkpoint.adapter:
        return
    if biases := sorted(checkpoint.adapter.overlay.new_biases):
        reporter.warn(
            f"The adapter adds biases that this architecture lacks, such as {biases[0]}. Other programs drop them."
        )
    if left_out := checkpoint.adapter.overlay.left_out:
        reporter.warn(f"The adapter's change to {left_out[0]}, which text never passes through, is not merged.")


def write_quantized(config: ReferenceConfig, recipe: Recipe, output: Path, force: bool, reporter: Reporter) -> Written:
    check_output(output, force, [Path(name) for name in (config.model, config.adapter) if name])
    folder = fetch_checked(config, reporter)
    if is_gguf_view(folder):
        raise BadInputError(
            f"{config.model} is in GGUF, which `llama quantize` does not take.",
            "Run it as it is, or quantize the original model.",
        )
    settings = engine_settings(config, folder)
    tokenizer = load_tokenizer(folder, settings.adapter)  # a bad one fails before the long work
    checkpoint = Checkpoint(config.model, folder, settings.adapter, settings.trust_remote_code)
    check_output(output, force, _source_folders(checkpoint))
    _warn_of_other_programs(checkpoint, reporter)
    selection = select_layers(checkpoint, recipe, settings, reporter.warn)
    samples = [] if recipe.calibration is None else _samples(checkpoint, tokenizer, recipe.calibration, reporter)
    if samples:
        _check_reach(checkpoint, recipe, selection, reporter)
    writer, peaks = Writer(checkpoint, recipe, selection), calibration.Peaks()
    thread_count = config.threads or hardware.usable_threads()
    with building(output, force, writer.size()) as partial:
        if samples:
            torch.set_num_threads(thread_count)
            device = find_device(config.device).name
            take = functools.partial(writer.round_ahead, partial) if recipe.feeds_errors_back else None
            peaks = calibration.calibrate(checkpoint, samples, device, reporter.progress, take)
        with loading_threads(thread_count) as threads:
            writer.write(partial, peaks, threads, reporter.progress)
        output_bytes = sum(file.stat().st_size for file in partial.glob("*.safetensors"))
    return Written(
        source_bytes=sum(tensor.size for tensor in checkpoint.source.tensors.values()),
        output_bytes=output_bytes,
        quantized_layers=len(selection.chosen),
        skipped_layers=selection.kept,
        calibration_tokens=sum(map(len, samples)),
    )


def measure_output(config: ReferenceConfig, output: Path, reporter: Reporter) -> quality.Quality | None:
    """Compares the output with its source. None if the source is too large for this machine."""
    folder = hub.fetch(config.model, config.revision)
    settings = replace(engine_settings(config, folder), scheme=None, kv_cache_format=None, caches_weights=False)
    prose = resources.files("llama_wizard.templates").joinpath("prose.txt").read_text("utf-8")
    opening, tokens = _tokens(load_tokenizer(output), prose, Checkpoint(str(output), output).spec.vocab_size)
    ours = (str(output), output, replace(settings, adapter=None))
    try:
        return quality.compare((config.model, folder, settings), ours, opening + tokens, reporter)
    except MachineError as error:
        reporter.warn(f"Accuracy was not measured. {error.problem}")
        return None
