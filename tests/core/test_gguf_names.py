"""Which files of a repository are models, and what a tag means. The names follow the big publishers' habits."""

import random

import pytest

from llama_wizard.gguf import names

LISTING = dict.fromkeys(
    [
        "README.md",
        "Qwen3-8B-Q4_K_M.gguf",
        "Qwen3-8B-Q4_K_M-00001-of-00002.gguf",
        "Qwen3-8B-Q4_K_M-00002-of-00002.gguf",
        "Qwen3-8B-Q4_K.gguf",
        "Qwen3-8B-IQ4_XS.gguf",
        "Qwen3-8B-UD-Q4_K_XL.gguf",
        "Qwen3-8B.i1-Q5_K_M.GGUF",
        "qwen3-8b-q6_k-imatrix.gguf",
        "Qwen3-8B-Q4_0.gguf",
        "Qwen3-8B-Q4_0_4_8.gguf",
        "Qwen3-8B-Q3_K_M-00001-of-00002.gguf",
        "Q8_0/model-00001-of-00002.gguf",
        "Q8_0/model-00002-of-00002.gguf",
        "BF16/Qwen3-8B-BF16.gguf",
        "mmproj-F16.gguf",
        "Qwen3-8B.mmproj-Q8_0.gguf",
        "mtp-Qwen3-8B-Q8_0.gguf",
        "Qwen3-8B-imatrix.gguf",
    ],
    1,
)


@pytest.mark.parametrize(
    ("tag", "parts"),
    [
        ("q4_k_m", ["Qwen3-8B-Q4_K_M.gguf"]),
        ("Q4_K", ["Qwen3-8B-Q4_K.gguf"]),
        ("Q4_0", ["Qwen3-8B-Q4_0.gguf"]),
        ("Q4_K_XL", ["Qwen3-8B-UD-Q4_K_XL.gguf"]),
        ("Q5_K_M", ["Qwen3-8B.i1-Q5_K_M.GGUF"]),
        ("Q6_K", ["qwen3-8b-q6_k-imatrix.gguf"]),
        ("Q8_0", ["Q8_0/model-00001-of-00002.gguf", "Q8_0/model-00002-of-00002.gguf"]),
        ("qwen3-8b-bf16.gguf", ["BF16/Qwen3-8B-BF16.gguf"]),
        ("F16", []),
        ("Q4_XS", []),
        ("Q3_K_M", []),
        ("mmproj-F16.gguf", []),
        ("Qwen3-8B-imatrix.gguf", []),
    ],
)
def test_a_tag_means_one_whole_model(tag, parts):
    assert [part for each in names.matching(names.variants_in(LISTING), tag) for part in each.parts] == parts


def test_the_most_exact_comes_first_but_for_floats():
    labels = [each.label for each in names.best_first(names.variants_in(LISTING))]
    assert labels[:5] == ["Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0"] and labels[-1] == "BF16"
    assert names.usual(names.variants_in(LISTING)).label == "Q4_K_M"


def test_each_label_finds_its_own_model():
    draw = random.Random(0)
    pieces = [("", "Q8_0/", "old/"), ("a", "b", "a-UD", "Q4_0"), ("", "-Q4_0", ".q8_0", "_f16"), (".gguf",)]
    for _ in range(300):
        variants = names.variants_in({"".join(map(draw.choice, pieces)): 1 for _ in range(draw.randint(1, 8))})
        assert all(names.matching(variants, each.label) == [each] for each in variants)
