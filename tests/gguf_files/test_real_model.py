"""SmolLM2, converted and quantized by llama.cpp's own tools, against transformers' reading of the same file."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llama_wizard.gguf.view import view_of
from llama_wizard.providers.reference.text.model_text import ModelText
from support.engine import load, logits_alone, mean_kl
from support.real_tools import LLAMA_CPP, call, from_conda_forge, llama_cpp_source
from support.text_models import PROSE

pytestmark = pytest.mark.slow


def test_a_real_q4_k_m_gives_the_tokens_and_logits_of_transformers(smol_folder, tmp_path):
    whole, quantized = tmp_path / "whole.gguf", tmp_path / "quantized.gguf"
    call(sys.executable, llama_cpp_source() / "convert_hf_to_gguf.py", smol_folder, "--outfile", whole)
    call(from_conda_forge(tmp_path / "llama.cpp", LLAMA_CPP) / "llama-quantize", whole, quantized, "Q4_K_M", 1)
    view = view_of(quantized)

    tokens = AutoTokenizer.from_pretrained(smol_folder).encode(PROSE)
    assert ModelText(view).encode(PROSE) == tokens

    reference = AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file=quantized.name, dtype=torch.float32)
    with torch.inference_mode():
        expected = reference(torch.tensor([tokens[:200]])).logits[0]
    loaded = load(view, None, warn=print, threads=1, caches_weights=False)
    assert mean_kl(expected, logits_alone(loaded, tokens[:200])) < 5e-3
