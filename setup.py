"""What pyproject.toml can't say: the packages in mapped folders, the C kernels, and the wheel's own build files."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

KERNELS = Path("providers/reference/kernels/cpu/csrc")


class BuildKernels(build_ext):
    def build_extensions(self) -> None:
        """Side by side, since each instruction set's file takes many seconds."""
        compile_in_turn = self.compiler.compile

        def compile_at_once(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                return list(pool.map(lambda source: compile_in_turn([source], **options)[0], sources))

        self.compiler.compile = compile_at_once
        super().build_extensions()

    def get_output_mapping(self) -> dict[str, str]:
        """An editable install links these files, and would fail on one that no compiler was there to build."""
        return {link: built for link, built in super().get_output_mapping().items() if Path(built).exists()}


class BuildPackages(build_py):
    def run(self) -> None:
        """With these, an install can lay its sources out again and build them for an image's platform."""
        super().run()
        if not self.editable_mode:
            folder = Path(self.build_lib, "llama_wizard", "_project")
            self.mkpath(str(folder))
            for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
                self.copy_file(name, str(folder / name))


packages = ["llama_wizard", *(f"llama_wizard.{name}" for name in find_packages("core"))]
for folder in ("distributions", "providers", "server", "templates", "wizard"):
    packages += [f"llama_wizard.{folder}"]
    packages += [f"llama_wizard.{folder}.{name}" for name in find_packages(folder)]

setup(
    packages=packages,
    include_package_data=False,
    cmdclass={"build_ext": BuildKernels, "build_py": BuildPackages},
    ext_modules=[
        # Loaded with ctypes, so it needs neither Python's headers nor libtorch.
        Extension(
            "llama_wizard.providers.reference.kernels.cpu._native",
            sources=sorted(path.as_posix() for path in KERNELS.glob("*.c")),
            depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
            # Python builds with -fwrapv, which puts index arithmetic into the inner loops.
            extra_compile_args=["-O3", "-g0", "-fno-wrapv", "-std=gnu11", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            # Without a compiler the install goes on, and start-up explains what is missing.
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
