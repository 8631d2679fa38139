"""`SOURCE TARGET TYPE`: llama.cpp's own quantizer, with its default choice of type for each tensor."""

import ctypes
import importlib
import sys


def main(source: str, target: str, quantization: str) -> int:
    api = importlib.import_module("llama_cpp")  # only the peers' environment has it
    parameters = api.llama_model_quantize_default_params()
    parameters.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{quantization}")
    return int(api.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(parameters)))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
