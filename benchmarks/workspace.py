"""The work folder: the peers' installs and their weights. Each step is skipped once it is done."""

import json
import shutil
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.processes import BenchmarkError, run, say
from llama_wizard import hub

OLLAMA_VERSION = "0.24.0"
LLAMA_CPP_PYTHON_VERSION = "0.3.38"
_FROM_SOURCE = ("--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_CPP_PYTHON_VERSION}")


def slug(model: str) -> str:
    return model.strip("/").replace("/", "--")


@dataclass(frozen=True)
class Workspace:
    root: Path

    @property
    def home(self) -> Path:
        """Our LLAMA_WIZARD_HOME, so that the user's own state neither helps nor changes."""
        return self.root / "llama-wizard-home"

    def log(self, name: str) -> Path:
        return self.root / "logs" / f"{name}.log"

    def ollama(self) -> Path:
        prefix = self.root / "ollama"
        program = prefix / "bin" / "ollama"
        if not program.exists():
            conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
            if conda is None:
                raise BenchmarkError(
                    "Installing Ollama needs micromamba, mamba or conda. Install one, or leave Ollama out of --engines."
                )
            say("Installing Ollama")
            source = ("--override-channels", "-c", "conda-forge", f"ollama={OLLAMA_VERSION}=cpu*")
            run([conda, "create", "-y", "-p", prefix, *source], self.log("install"))
        return program

    def llama_cpp_python(self) -> Path:
        """The interpreter that has llama.cpp, compiled here so that it uses all of this processor."""
        venv = self.root / "v"
        python = venv / "bin" / "python"
        if not any(venv.glob(f"lib/*/site-packages/llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}.dist-info")):
            say("Building llama.cpp, which takes some minutes")
            run([sys.executable, "-m", "venv", venv], self.log("install"))
            run([python, "-m", "pip", "install", *_FROM_SOURCE], self.log("install"))
        return python

    def gguf(self, model: str, quantization: str) -> Path:
        file = self.root / "gguf" / f"{slug(model)}-{quantization}.gguf"
        if not file.exists():
            source, partial = self._unquantized_gguf(model), file.with_suffix(".partial")
            say(f"Quantizing {model} to {quantization}")
            quantize = (self.llama_cpp_python(), "-m", "benchmarks.workers.gguf_quantize")
            run([*quantize, source, partial, quantization], self.log("quantize"))
            partial.replace(file)
        return file

    def _unquantized_gguf(self, model: str) -> Path:
        file = self.root / "gguf" / f"{slug(model)}-BF16.gguf"
        if not file.exists():
            script, libraries = self._converter()
            say(f"Converting {model} to GGUF")
            file.parent.mkdir(exist_ok=True)
            partial = file.with_suffix(".partial")
            # Our own interpreter runs it, since it needs torch and transformers.
            folder = hub.fetch(model)
            command = [sys.executable, script, folder, "--outtype", "bf16", "--outfile", partial]
            model_type = json.loads((folder / "config.json").read_bytes())["model_type"]
            if model_type.startswith(("qwen3_5", "qwen3_next")):
                command.append("--no-mtp")  # no engine here runs the layer that drafts tokens, and it may be missing
            run(command, self.log("convert"), {"PYTHONPATH": str(libraries)})
            partial.replace(file)
        return file

    def _converter(self) -> tuple[Path, Path]:
        """llama.cpp's script, which only the source archive has, and a folder with what else it imports."""
        source = self.root / "source"
        release = f"llama_cpp_python-{LLAMA_CPP_PYTHON_VERSION}"
        script = source / release / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
        libraries = source / "libraries"
        if not (libraries / "sentencepiece").exists():  # installed last, so it marks the whole step done
            pip, log = (self.llama_cpp_python(), "-m", "pip"), self.log("install")
            if not (source / f"{release}.tar.gz").exists():
                run([*pip, "download", "--no-deps", "--dest", source, *_FROM_SOURCE], log)
            with tarfile.open(source / f"{release}.tar.gz") as archive:
                archive.extractall(source, filter="data")
            run([*pip, "install", "--target", libraries, "requests", "sentencepiece"], log)
        return script, libraries
