"""A bundle is one tar archive with all that a distribution needs: its file, lock, wheels and weights."""

import hashlib
import io
import platform
import re
import shutil
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from llama_wizard import hub
from llama_wizard.distributions.build import environments
from llama_wizard.distributions.build.builder import LOCK_FILE
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import RUNNING_PYTHON
from llama_wizard.distributions.file import model_files
from llama_wizard.distributions.file.answers import Answers, with_answers
from llama_wizard.distributions.yaml_file import parse, to_yaml
from llama_wizard.errors import BadInputError, MachineError
from llama_wizard.files import home, is_file, replacing, write_text
from llama_wizard.hub import Progress
from llama_wizard.installation.systems import require_disk
from llama_wizard.model_names import split_tag

MANIFEST = "bundle.json"

_PLATFORM = f"{sys.platform}-{platform.machine().lower()}"
_BLOCK = 2**22
_LARGEST_MANIFEST = 2**24
# No part of a path may be empty, or lead upwards.
_PART = r"[^/\\:.\x00][^/\\:\x00]*"
_RelativePath = Annotated[str, Field(pattern=rf"^{_PART}(/{_PART})*$")]


class _File(BaseModel):
    size: int = Field(ge=0)
    sha256: str


class _Model(BaseModel):
    """A Hub model, which has a commit, or a folder, which has none."""

    name: _RelativePath
    commit: Annotated[str, Field(pattern=r"^[0-9a-f]{40}$")] | None = None
    revision: _RelativePath | None = None
    entry: _RelativePath | None = None  # a GGUF model's first file, or Ollama's manifest


class _Manifest(BaseModel):
    version: Literal[1] = 1
    python: Annotated[str, Field(pattern=r"^3\.\d+$")] = RUNNING_PYTHON
    platform: str = _PLATFORM
    distribution: str
    models: dict[Annotated[str, Field(pattern=r"^\w+$")], _Model]
    files: dict[_RelativePath, _File]


def _describe(path: Path) -> _File:
    with path.open("rb") as file:
        return _File(size=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


def write_bundle(output: Path, distribution: Distribution, wheels: Path, progress: Progress) -> None:
    """`wheels` holds the lock too. The models must be on disk."""
    paths = {name if (name := path.name) == LOCK_FILE else f"wheels/{name}": path for path in sorted(wheels.iterdir())}
    models, places = {}, {}
    for files in model_files.named_by(distribution):
        contents = files.contents()
        for inner, path in contents.by_place().items():
            if not re.fullmatch(rf"{_PART}(/{_PART})*", inner):
                raise BadInputError(f"A bundle can't hold {path}.", "Remove it, or give it a name with no : or \\.")
            paths[f"models/{files.field}/{inner}"] = path
        folder, entry = contents.folder.name, contents.entry
        if files.is_own:
            models[files.field] = _Model(name=folder.lstrip(".").replace(":", "-") or "model", entry=entry)
            places[files.field] = f"./models/{files.field}" + (f"/{entry}" if entry else "")
        else:
            repository = split_tag(files.name)[0]
            models[files.field] = _Model(name=repository, commit=folder, revision=files.revision, entry=entry)
            places |= {files.field: f"{repository}:{entry}"} if entry and repository == files.name else {}
    total, done = sum(path.stat().st_size for path in paths.values()), 0
    require_disk(output.parent, total, "Free some space, or choose another `--output`.")
    described = {}
    for name, path in paths.items():
        described[name] = _describe(path)
        progress("Writing the bundle", (done := done + described[name].size) // 2, total)
    text = to_yaml(distribution.model_copy(update={"provider": distribution.provider.model_copy(update=places)}))
    described["distribution.yaml"] = _File(size=len(text.encode()), sha256=hashlib.sha256(text.encode()).hexdigest())
    manifest = _Manifest(distribution=text, models=models, files=described).model_dump_json(indent=2)

    with replacing(output) as file, tarfile.open(fileobj=file, mode="w") as archive:

        def add(name: str, size: int, content: IO[bytes]) -> None:
            member = tarfile.TarInfo(name)
            member.size = size
            archive.addfile(member, content)

        for name, content in ((MANIFEST, manifest.encode()), ("distribution.yaml", text.encode())):
            add(name, len(content), io.BytesIO(content))
        for name, path in paths.items():
            with path.open("rb") as source:
                add(name, described[name].size, source)
            progress("Writing the bundle", (done := done + described[name].size) // 2, total)


def is_bundle(path: str) -> bool:
    """Any archive counts, so that another one is refused as a bundle and not as YAML."""
    if not is_file(path):
        return False
    with Path(path).open("rb") as file:
        start = file.read(262)
    return start[257:] == b"ustar" or start.startswith((b"\x1f\x8b", b"\xfd7zXZ"))


def _move(source: Path, target: Path) -> None:
    """The target appears whole or not at all, even between disks. A later move overwrites a killed one's part."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.partial")
    shutil.move(source, partial)
    partial.replace(target)


class Bundle:
    """A bundle on disk, whose manifest has been read and checked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as archive:
            first = archive.next()
            if not first or first.name != MANIFEST or not first.isfile() or first.size > _LARGEST_MANIFEST:
                raise BadInputError(f"{path} is not a bundle.", "Make one with `llama export NAME --format bundle`.")
            try:
                self._manifest = _Manifest.model_validate_json((archive.extractfile(first) or io.BytesIO()).read())
            except ValidationError as error:
                if any(fault["loc"] == ("version",) for fault in error.errors()):
                    raise BadInputError(f"{path} is from a newer llama-wizard.", "Upgrade this one.") from None
                raise self._damaged(f"{MANIFEST} is not valid") from None
        text_sum = hashlib.sha256(self._manifest.distribution.encode()).hexdigest()
        if text_sum != getattr(self._manifest.files.get("distribution.yaml"), "sha256", None):
            raise self._damaged("distribution.yaml does not match its checksum")
        if self._manifest.platform != _PLATFORM:
            problem = f"{path} holds wheels for {self._manifest.platform}, and this is {_PLATFORM}."
            raise MachineError(problem, "Export it again on a machine like this one.")

    def _damaged(self, cause: str) -> BadInputError:
        return BadInputError(f"{self._path} is damaged: {cause}.", "Copy or export it again.")

    @contextmanager
    def _opened(self) -> Iterator[tarfile.TarFile]:
        try:
            with tarfile.open(self._path, "r|*") as archive:
                yield archive
        except (tarfile.TarError, EOFError) as error:
            raise self._damaged(str(error)) from None

    def _model_folder(self, field: str) -> Path:
        model = self._manifest.models[field]
        if model.commit:
            return model_files.ModelFiles(field, model.name, None).repository / "snapshots" / model.commit
        sums = [file.sha256 for name, file in self._manifest.files.items() if name.startswith(f"models/{field}/")]
        return home() / "models" / hashlib.sha256(repr(sums).encode()).hexdigest()[:12] / model.name

    def distribution(self, flags: Answers) -> Distribution:
        """The distribution as it will be once the bundle is unpacked."""
        distribution = parse(self._manifest.distribution.encode(), str(self._path), self._path.parent)
        changes: dict[str, object] = {}
        for field, model in self._manifest.models.items():
            known = model_files.ModelFiles(field, model.name, model.revision).snapshot()
            # This machine's cache may have the branch at another commit, and keeps it there.
            if not model.commit or (known.exists() and known.name != model.commit):
                pins_commit = model.commit and field == "model"
                path = self._model_folder(field) / (model.entry or "")
                changes |= {"revision": model.commit} if pins_commit else {field: str(path)}
        if self._manifest.python != RUNNING_PYTHON:
            changes["environment"] = distribution.environment.model_dump() | {"python": self._manifest.python}
        return with_answers(with_answers(distribution, changes), flags)

    def _extract(self, folder: Path, progress: Progress) -> None:
        waiting = dict(self._manifest.files)
        total, done = sum(file.size for file in waiting.values()), 0
        require_disk(folder, total)
        with self._opened() as archive:
            for member in archive:
                if member.name == MANIFEST:
                    continue
                expected = waiting.pop(member.name, None)
                if not expected or not member.isfile() or member.size != expected.size:
                    raise self._damaged(f"{member.name} is not as {MANIFEST} lists it")
                source, digest = archive.extractfile(member), hashlib.sha256()
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / member.name).open("xb") as target:
                    while source and (block := source.read(_BLOCK)):
                        digest.update(block)
                        progress("Verifying the bundle", done := done + target.write(block), total)
                if digest.hexdigest() != expected.sha256:
                    raise self._damaged(f"{member.name} does not match its checksum")
        if waiting:
            raise self._damaged(f"{next(iter(waiting))} is missing")

    def unpack(self, distribution: Distribution, progress: Progress) -> None:
        """Nothing is kept unless all of it is right. Call it with the distribution locked."""
        staging = home() / "unpacking" / distribution.name
        shutil.rmtree(staging, ignore_errors=True)  # left by a run that was killed
        staging.mkdir(parents=True)
        try:
            self._extract(staging, progress)
            for field, model in self._manifest.models.items():
                source, target = staging / "models" / field, self._model_folder(field)
                for path in model_files.files_in(source):
                    if not (target / path.relative_to(source)).exists():
                        _move(path, target / path.relative_to(source))
                if model.commit and not model.entry:
                    hub.mark_complete(target)
                files = model_files.ModelFiles(field, model.name, model.revision)
                if model.commit and not files.snapshot().exists():
                    write_text(files.repository / "refs" / (model.revision or "main"), model.commit)
            if distribution.environment.type == "venv":
                wheelhouse = environments.wheelhouse_for(distribution)
                shutil.rmtree(wheelhouse.parent, ignore_errors=True)  # an earlier bundle's
                for path in (*staging.glob("wheels/*"), *staging.glob(LOCK_FILE)):  # the lock marks them complete
                    _move(path, wheelhouse / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
