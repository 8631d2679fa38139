"""Runs the NEON kernels under qemu, in place of the call into the native library."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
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


def _relocated(struct, offsets):
    """Every field is eight bytes, and no count or factor looks like the address of one of our arrays."""
    words = np.frombuffer(bytes(struct), np.uint64).tolist()
    return np.array([BASE + offsets[word] if word in offsets else word for word in words], np.uint64).tobytes()


def install(monkeypatch, executable):
    real_run = program.Program.run
    arrays = []

    def remember_arrays(self, *arguments):
        arrays[:] = self.arrays
        real_run(self, *arguments)

    def run(isa, threads, ops, batch):
        sizes = {array.ctypes.data: array.nbytes for array in (*arrays, *batch.arrays)}
        image, offsets = bytearray(), {}

        def append(data):
            image.extend(bytes(-len(image) % 64) + data)
            return len(image) - len(data)

        for address, size in sizes.items():
            offsets[address] = append(ctypes.string_at(address, size))
        addresses = [BASE, BASE + append(_relocated(batch, offsets)), BASE + append(_relocated(ops, offsets))]
        file = executable.with_name("image")
        file.write_bytes(image)
        subprocess.run([QEMU, executable, file, *map(str, [*addresses, len(ops), isa, threads])], check=True)
        result = file.read_bytes()
        for address, size in sizes.items():
            changed = result[offsets[address] : offsets[address] + size]
            if changed != image[offsets[address] : offsets[address] + size]:
                ctypes.memmove(address, changed, size)

    monkeypatch.setattr(program.Program, "run", remember_arrays)
    monkeypatch.setattr(library, "run", run)
