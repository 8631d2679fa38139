import io
import random
import struct
from pathlib import Path

import gguf
import numpy as np
import pytest

from llama_wizard.errors import BadInputError
from llama_wizard.gguf.header import is_gguf, parse_header, part_names, read_header


def write(path, **splitting):
    writer = gguf.GGUFWriter(path, "llama", **splitting)
    writer.add_array("words", ["a", "", "é日本", "x" * 300])
    writer.add_array("scores", [0.5, -2.0])
    writer.add_bool("flag", True)
    writer.add_int64("negative", -5)
    values = np.random.default_rng(0).normal(size=(3, 4, 64)).astype(np.float32)
    for kind in (gguf.GGMLQuantizationType.Q4_0, gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0):
        writer.add_tensor(kind.name.lower(), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


class Trickle(io.BytesIO):
    def read(self, count):
        return super().read(min(count, 7))


def test_a_header_reads_as_in_the_gguf_package_whatever_the_name_or_stream(tmp_path):
    file = write(tmp_path / "sha256-abc")
    header, theirs = read_header(file), gguf.GGUFReader(file)
    assert is_gguf(file) and not is_gguf(tmp_path) and not is_gguf(Path(__file__))
    assert header.metadata == {key: each.contents() for key, each in theirs.fields.items() if key[:5] != "GGUF."}
    assert [(each.name, each.dtype, each.shape, each.offset, each.size) for each in header.tensors.values()] == [
        (each.name, each.tensor_type.name, (3, 4, 64), each.data_offset, each.n_bytes) for each in theirs.tensors
    ]
    assert parse_header(Trickle(file.read_bytes()), file, None) == header


def test_a_split_file_is_read_from_any_part_and_needs_them_all(tmp_path):
    write(tmp_path / "m.gguf", split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    assert part_names(parts[1].name) == [part.name for part in parts]
    header = read_header(parts[1])
    assert (header.architecture, [each.file for each in header.tensors.values()]) == ("llama", parts)
    alone = parts[2].rename(tmp_path / "alone.gguf")
    with pytest.raises(BadInputError, match=r"Can't read .*m-00003-of-00003\.gguf"):
        read_header(parts[0])
    with pytest.raises(BadInputError, match=r"alone\.gguf is part 3 of 3"):
        read_header(alone)


def test_every_cut_is_refused_and_no_damage_escapes_as_another_error(tmp_path):
    whole = write(tmp_path / "m.gguf").read_bytes()
    tensors = list(read_header(tmp_path / "m.gguf").tensors.values())
    for length in [*range(tensors[0].offset), tensors[-1].offset + tensors[-1].size - 1]:
        with pytest.raises(BadInputError, match=r"m\.gguf is cut short"):
            parse_header(io.BytesIO(whole[:length]), Path("m.gguf"), length)
    generator, refused = random.Random(0), 0
    for _ in range(2000):
        data = bytearray(whole)
        for _ in range(generator.randint(1, 3)):
            data[generator.randrange(tensors[0].offset)] = generator.choice([0, 1, 9, 255, generator.randrange(256)])
        try:
            header = parse_header(io.BytesIO(data), Path("m.gguf"), len(data))
        except BadInputError as error:
            assert "m.gguf" in error.problem
            refused += 1
        else:
            assert all(each.offset + each.size <= len(data) for each in header.tensors.values())
    assert refused > 500


@pytest.mark.parametrize(
    ("start", "fault"),
    [
        (struct.pack("<IQQ", 3, 2**60, 0), "claims 1,152,921,504,606,846,976 tensors"),
        (struct.pack("<IQQQ", 3, 0, 1, 2**40), "claims more than 100 MB"),
        (struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 10**7), "k claims 10,000,000 values"),
        (struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (struct.pack("<IQQ", 1, 0, 0), "version 1"),
    ],
)
def test_an_oversized_or_foreign_header_is_refused_before_more_is_read(start, fault):
    stream = io.BytesIO(b"GGUF" + start + bytes(2**22))
    with pytest.raises(BadInputError, match=fault):
        parse_header(stream, Path("m.gguf"), None)
    assert stream.tell() <= 2**20
