"""The command that writes a quantized checkpoint."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from llama_wizard.errors import BadInputError, describe_os_error
from llama_wizard.wizard.flags import AsJson, Commands, Flags, Target, with_some_field_flags

_MOST_CALIBRATION_CHARACTERS = 2**22


def _read_calibration(path: str) -> str:
    from llama_wizard.files import expand

    fix = "Give a UTF-8 text file as --calibration."
    try:
        with expand(path).open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_CALIBRATION_CHARACTERS)
    except OSError as error:
        raise BadInputError(f"Can't read {path}: {describe_os_error(error)}.", fix) from error
    except ValueError as error:
        raise BadInputError(f"{path} is not UTF-8 text.", fix) from error
    if not text.strip():
        raise BadInputError(f"{path} has no text.", fix)
    return text


def _print(report: dict[str, Any]) -> None:
    from llama_wizard.units import counted, format_bytes
    from llama_wizard.wizard import output

    size, source, skipped = report["output_bytes"], report["source_bytes"], report["skipped_layers"]
    layers = counted(report["quantized_layers"], "layer") + (f", and {skipped} skipped" if skipped else "")
    rows = [
        ("Output", report["output"]),
        ("Weights", f"{report['quantization']}: {layers}"),
        ("Size", f"{format_bytes(size)}, {size / source:.0%} of the source's {format_bytes(source)}"),
    ]
    if tokens := report["calibration_tokens"]:
        rows.append(("Calibrated on", counted(tokens, "token")))
    if quality := report["quality"]:
        change = quality["perplexity"] / quality["reference_perplexity"] - 1
        rows.append((f"Mean KL, {quality['tokens']} tokens", f"{quality['kl']:.4f}"))
        rows.append(("Perplexity", f"{quality['perplexity']:.2f} ({change:+.1%} from the source)"))
    output.print_table(rows)


@with_some_field_flags(
    "quantization", "kv_cache_dtype", "adapter", "revision", "trust_remote_code", "device", "threads"
)
def quantize(
    flags: Flags,
    target: Target,
    folder: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="The folder to write.")],
    calibration: Annotated[
        str | None, typer.Option(metavar="FILE", help="A text to fit integer weights to, or to measure FP8 scales on.")
    ] = None,
    attention_scales: Annotated[
        bool, typer.Option("--attention-scales", help="Calibrate scales for queries, keys and values.")
    ] = False,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Layers to leave as they are. May be repeated.")
    ] = None,
    feed_forward_only: Annotated[
        bool, typer.Option("--feed-forward-only", help="Meta's recipe: spare attention, and the first and last layer.")
    ] = False,
    quality: Annotated[bool, typer.Option(help="Compare the result with the source, loading both.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Replace a model that is in the folder.")] = False,
    as_json: AsJson = False,
) -> None:
    """Write a quantized checkpoint, in the compressed-tensors format."""
    from llama_wizard.distributions.targets import resolve_target
    from llama_wizard.files import expand
    from llama_wizard.providers.local_model import LocalModelConfig
    from llama_wizard.providers.reference.config import ReferenceConfig
    from llama_wizard.providers.reference.quantizer.recipe import Recipe, exportable
    from llama_wizard.wizard import output

    provider = resolve_target(target, flags).provider
    if not isinstance(provider, LocalModelConfig):
        raise BadInputError(f"{target} uses the {provider.type} provider.", "Give a model's Hub id or folder.")
    config = ReferenceConfig.of(provider)
    if not folder.strip():
        raise BadInputError("--output is empty.", "Give the folder to write.")
    recipe = Recipe(
        scheme=exportable(config.quantization.scheme()),
        calibration=None if calibration is None else _read_calibration(calibration),
        kv_scales=attention_scales or config.kv_cache_dtype == "fp8",
        query_scales=attention_scales,
        skip=tuple(skip or ()),
        feed_forward_only=feed_forward_only,
    )
    from llama_wizard.providers.reference.quantizer.run import measure_output, write_quantized

    path = expand(folder).resolve()
    with output.TerminalReporter() as reporter:
        written = write_quantized(config, recipe, path, force, reporter)
    report = {"output": str(path), "quantization": str(recipe.scheme), **asdict(written), "quality": None}
    if quality:
        output.say(f"Wrote {path}. Measuring its accuracy...")
        with output.TerminalReporter() as reporter:
            measured = measure_output(config, path, reporter)
        report["quality"] = measured and asdict(measured)
    (output.print_json if as_json else _print)(report)


COMMANDS: Commands = {"quantize": quantize}
