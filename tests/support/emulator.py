"""Runs the NEON kernels under qemu, in place of the call into the native library."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from llama_wizard.providers.reference.kernels.cpu import library, program

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
BASE = 1 << 36


def build(folder):
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        reason = "NEON needs Debian's qemu-user and gcc-aarch64-linux-gnu"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    sources = Path(library.__file__).resolve().parent / "csrc"
    files = [Path(__file__).with_suffix(".c"), *sources.glob("*.c")]
    for file in files:  # one at a time, or a compiler cache could not keep them
        subprocess.run([COMPILER, "-O3", "-Wall", "-Werror", f"-I{sources}", "-c", file], cwd=folder, check=True)
    subprocess.run([COMPILER, "-static", "-pthread", *folder.glob("*.o"), "-lm", "-o", folder / "neon"], check=True)
    return folder / "neon"


def _pointer_fields(struct):
    return [name for name, kind in struct._fields_ if kind is ctypes.c_void_p and getattr(struct, name)]


def install(monkeypatch, executable):
    real_run = program.Program.run
    tensors = []

    def remember_tensors(self, *arguments):
        tensors[:] = self.tensors
        real_run(self, *arguments)

    def run(isa, threads, ops, batch):
        sizes = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
        counts = {
            "positions": batch.tokens,
            "slots": batch.tokens,
            "starts": batch.sequences + 1,
            "tables": batch.sequences * batch.table_width,
            "output_rows": batch.outputs,
        }
        sizes |= {getattr(batch, name): 4 * count for name, count in counts.items()}
        image, offsets = bytearray(), {}

        def append(data):
            image.extend(bytes(-len(image) % 64) + data)
            return len(image) - len(data)

        for address, size in sizes.items():
            offsets[address] = append(ctypes.string_at(address, size))
        ops = type(ops).from_buffer_copy(ops)
        for struct in (batch, *ops):
            for name in _pointer_fields(struct):
                setattr(struct, name, BASE + offsets[getattr(struct, name)])
        addresses = [BASE, BASE + append(bytes(batch)), BASE + append(bytes(ops))]
        file = executable.with_name("image")
        file.write_bytes(image)
        subprocess.run([QEMU, executable, file, *map(str, [*addresses, len(ops), isa, threads])], check=True)
        result = file.read_bytes()
        for address, size in sizes.items():
            changed = result[offsets[address] : offsets[address] + size]
            if changed != image[offsets[address] : offsets[address] + size]:
                ctypes.memmove(address, changed, size)

    monkeypatch.setattr(program.Program, "run", remember_tensors)
    monkeypatch.setattr(library, "run", run)
