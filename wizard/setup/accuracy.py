"""How far each quantization strays from float32, as docs/performance.md measured it."""

# The mean KL, and the model that it was measured on.
MEASURED = {
    "fp8": ("0.0107", "SmolLM2-135M-Instruct"),
    "int8": ("0.0019", "SmolLM2-135M-Instruct"),
    "int4": ("0.093", "SmolLM2-1.7B-Instruct"),
}


def footnote() -> str:
    by_model: dict[str, list[str]] = {}
    for name, (_, model) in MEASURED.items():
        by_model.setdefault(model.removesuffix("-Instruct"), []).append(name)
    sources = [model if len(by_model) == 1 else f"{model} ({', '.join(names)})" for model, names in by_model.items()]
    return f"Error is mean KL from float32, as measured on {' and '.join(sources)}."
