"""How far each quantization strays from float32, as docs/performance.md measured it."""

MODEL = "SmolLM2-1.7B-Instruct"
MEAN_KL = {"fp8": "0.0099", "int8": "0.0014", "int4": "0.093"}
FOOTNOTE = f"Error is mean KL from float32, as measured on {MODEL}."
