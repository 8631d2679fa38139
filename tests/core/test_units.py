import random

import pytest

from llama_wizard.units import counted, format_bytes, parse_integer


@pytest.mark.parametrize(
    "text", [4096, 4096.0, "4096", " 4096 ", "+4096", "04096", "4k", "4 K", "4,096", "4_096", "4\xa0096"]
)
def test_one_length_has_many_spellings(text):
    assert parse_integer(text) == 4096


@pytest.mark.parametrize(
    "text",
    ["", "abc", "4.096", "40,96", "1,024_000", "0.3k", "k", "1e3", "0x10", "²", "9" * 5000, 1.5, True, None, [1]],
    ids=lambda text: repr(text)[:12],
)
def test_anything_doubtful_is_refused(text):
    with pytest.raises(ValueError, match="is not a whole number"):
        parse_integer(text)


def test_any_number_reads_back_from_each_spelling():
    rng = random.Random(0)
    for number in (rng.randrange(10 ** rng.randint(1, 12)) for _ in range(500)):
        for text in (str(number), f"{number:,}", f"{number:_}"):
            assert parse_integer(text) == number
        assert parse_integer(f"{number}.5k") == number * 1024 + 512


def test_random_text_keeps_its_digits_or_is_refused():
    rng, accepted = random.Random(1), 0
    for _ in range(5000):
        text = "".join(rng.choices("0123456789,._ -+e", k=rng.randint(0, 7)))
        try:
            number = parse_integer(text)
        except ValueError:
            continue
        accepted += 1
        assert abs(number) == int("".join(filter(str.isdigit, text)))
        assert not set(text) & set(".e")
    assert accepted > 500


def test_amounts_are_written_for_people():
    assert [format_bytes(count) for count in (2048, 130 * 2**20, 3 * 2**29)] == ["2 KiB", "130 MiB", "1.5 GiB"]
    assert [counted(count, "token") for count in (0, 1, 2)] == ["0 tokens", "1 token", "2 tokens"]
