"""Runs kernels that this processor can't: Arm's under qemu, and the newer x86 ones on software_x86.h."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from llama_wizard.providers.reference.kernels.cpu import library, program

COMPILER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
# Each lacks the next one's instructions, so a kernel that used them would stop.
PROCESSORS = {"neon": "cortex-a72", "neon-dotprod": "neoverse-n1", "neon-i8mm": "max"}
BASE = 1 << 36
# Specializing every tile takes a minute to compile, and the tests' inputs are small.
QUICK_BUILD = ("-O0", "-DINLINE=static inline")
SOURCES = Path(library.__file__).resolve().parent / "csrc"


def _compile(compiler, flags, files, folder):
    for file in files:  # one at a time, or a compiler cache could not keep them
        subprocess.run([compiler, *flags, "-Wall", "-Werror", f"-I{SOURCES}", "-c", file], cwd=folder, check=True)
    return ["-pthread", *folder.glob("*.o"), "-lm"]


def build_for_arm(folder, flags=QUICK_BUILD):
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        reason = "NEON needs Debian's qemu-user and gcc-aarch64-linux-gnu"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    objects = _compile(COMPILER, flags, [Path(__file__).with_suffix(".c"), *SOURCES.glob("*.c")], folder)
    subprocess.run([COMPILER, "-static", *objects, "-o", folder / "kernels"], check=True)
    return folder / "kernels"


def build_software_x86(folder):
    header = Path(__file__).with_name("software_x86.h")
    flags = [*QUICK_BUILD, "-fPIC", "-mavx2", "-mfma", "-mf16c", "-Wno-psabi", "-include", header]
    objects = _compile("gcc", flags, SOURCES.glob("*.c"), folder)
    subprocess.run(["gcc", "-shared", "-Wl,-Bsymbolic", *objects, "-o", folder / "kernels.so"], check=True)
    return ctypes.CDLL(folder / "kernels.so")


def install_software_x86(monkeypatch, software):
    software.lw_run.argtypes = library._library().lw_run.argtypes
    monkeypatch.setattr(library._library(), "lw_run", software.lw_run)


def _relocated(struct, offsets):
    """Every field is eight bytes, and no count or factor looks like the address of one of our arrays."""
    words = np.frombuffer(bytes(struct), np.uint64).tolist()
    return np.array([BASE + offsets[word] if word in offsets else word for word in words], np.uint64).tobytes()


def install_arm(monkeypatch, executable):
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
        arguments = map(str, [*addresses, len(ops), isa, threads])
        subprocess.run([QEMU, "-cpu", PROCESSORS[isa], executable, file, *arguments], check=True)
        result = file.read_bytes()
        for address, size in sizes.items():
            changed = result[offsets[address] : offsets[address] + size]
            if changed != image[offsets[address] : offsets[address] + size]:
                ctypes.memmove(address, changed, size)

    monkeypatch.setattr(program.Program, "run", remember_arrays)
    monkeypatch.setattr(library, "run", run)
