"""How an image is run: its mounts, devices, port and user."""

import csv
import hashlib
import io
import os
import re
import shutil
import stat
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from llama_wizard import hardware
from llama_wizard.distributions import tools
from llama_wizard.distributions.build.container_engines import Engine
from llama_wizard.distributions.config import Distribution
from llama_wizard.distributions.environment_config import DockerEnvironment, Environment
from llama_wizard.distributions.file import model_files
from llama_wizard.distributions.file.variables import REFERENCE
from llama_wizard.errors import BadInputError, MachineError, UserError
from llama_wizard.files import read_record, write_record
from llama_wizard.installation.torch_builds import INDEX_VARIABLE
from llama_wizard.providers.remote.config import RemoteConfig
from llama_wizard.server.config import ServerConfig

KEY_VARIABLE = "LLAMA_API_KEY"
SHARED_MEMORY = "2g"  # the default of 64 MB is too little for NCCL
ALL_ADDRESSES = "0.0.0.0"
AMD_DEVICES = ("/dev/kfd", "/dev/dri")

_IMAGE_FILE = "image.json"
_SHARE_NETWORK = "Add `run_args: [--network=host]` to `environment`, or use `--environment venv`."
_HUB_MOUNT = "/models/hub"
_CARD_SELECTIONS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HSA_OVERRIDE_GFX_VERSION")
_HOST_SETTINGS = ("LLAMA_WIZARD_HOME", INDEX_VARIABLE)  # a container has its own home, and installs nothing


@dataclass(frozen=True)
class Image:
    """A built image, and the engine that holds it."""

    engine: Engine
    tag: str
    volume: str  # keeps the quantized weights between runs

    @classmethod
    def planned(cls, engine: Engine, folder: Path) -> "Image":
        """The names are unique to the distribution's folder, so that none can be someone else's."""
        owner = hashlib.sha256(os.fsencode(folder.parent.resolve())).hexdigest()[:12]
        return cls(engine, f"localhost/llama-wizard-{owner}:{folder.name}", f"llama-wizard-{owner}")

    @classmethod
    def of_build(cls, folder: Path) -> "Image | None":
        """None if the build has no image, or is a copy of another distribution's, which still owns the image."""
        fields = read_record(folder / _IMAGE_FILE)
        image = cls.planned(Engine(**fields["engine"]), folder) if fields else None
        return image if image and image.tag == fields["tag"] else None

    def record(self, folder: Path) -> None:
        write_record(folder / _IMAGE_FILE, asdict(self))

    def remove(self) -> None:
        if not shutil.which(self.engine.command[0]):  # the engine has been uninstalled
            return
        answer = self.engine.perform("rmi", self.tag)
        if answer.returncode and not re.search("no such image|image not known", answer.stderr, re.IGNORECASE):
            problem = f"Can't remove the image {self.tag}: {tools.last_line(answer.stderr)}"
            raise UserError(problem, "Start the engine, or stop the containers that use the image.")

    def exists(self) -> bool:
        return self.engine.ask("image", "inspect", self.tag).returncode == 0


def check(distribution: Distribution, fix: str = _SHARE_NETWORK) -> None:
    provider, environment = distribution.provider, distribution.environment
    is_isolated = not (isinstance(environment, DockerEnvironment) and environment.shares_host_network)
    if isinstance(provider, RemoteConfig) and provider.is_loopback and is_isolated:
        raise BadInputError(f"Inside a container, {provider.base_url} is the container itself.", fix)


def check_weights_are_readable(engine: Engine, distribution: Distribution) -> None:
    if not engine.remaps_users or "--userns" in " ".join(getattr(distribution.environment, "run_args", ())):
        return
    for contents, _ in _own_models(distribution).values():
        if any(file.exists() and not file.stat().st_mode & stat.S_IROTH for file in contents.files):
            raise MachineError(
                f"This Docker remaps user ids, so a container can't read the private files in {contents.folder}.",
                "Make them readable with `chmod -R o+rX`, or add `run_args: [--userns=host]` to `environment`.",
            )


def settings_to_pass() -> list[str]:
    """The names of the variables set here that should hold inside a container too."""
    ours = [name for name in os.environ if name.startswith("LLAMA_WIZARD_") and name not in _HOST_SETTINGS]
    return [*sorted(ours), *(name for name in _CARD_SELECTIONS if name in os.environ)]


def key_references(distribution: Distribution) -> list[re.Match[str]]:
    keys = (distribution.server.api_key, getattr(distribution.provider, "api_key", None))
    return [match for key in keys if (match := REFERENCE.fullmatch(key or ""))]


def _own_models(distribution: Distribution) -> dict[str, tuple[model_files.Contents, str]]:
    """For each field that names a path: its files, and the place of their folder in a container."""
    own = {files.field: files.contents() for files in model_files.named_by(distribution) if files.is_own}
    return {field: (each, f"/models/{field}/{each.folder.name}".rstrip("/")) for field, each in own.items()}


def folder_mounts(distribution: Distribution) -> dict[str, Path]:
    """What to mount at each place in the container. Links would dangle there, so their files are mounted singly."""
    mounts: dict[str, Path] = {}
    for contents, place in _own_models(distribution).values():
        if contents.entry or any(file.is_symlink() for file in contents.files):
            mounts |= {f"{place}/{name}": file.resolve() for name, file in contents.by_place().items()}
        else:
            mounts[place] = contents.folder
    return mounts


def seen_inside(distribution: Distribution, server: ServerConfig) -> Distribution:
    places = {
        field: f"{place}/{contents.entry}" if contents.entry else place
        for field, (contents, place) in _own_models(distribution).items()
    }
    provider = distribution.provider.model_copy(update=places)
    return distribution.model_copy(update={"environment": Environment(), "provider": provider, "server": server})


def as_exported(distribution: Distribution) -> Distribution:
    """What an image serves when it is run without llama-wizard."""
    server = distribution.server
    key = server.api_key or f"${{env.{KEY_VARIABLE}}}"
    changes = {"host": ALL_ADDRESSES, "port": server.port or ServerConfig().port, "api_key": key}
    return seen_inside(distribution, server.model_copy(update=changes))


def _mount(source: Path, place: str) -> list[str]:
    line = io.StringIO()
    csv.writer(line).writerow(["type=bind", f"source={source}", f"target={place}", "readonly"])
    return ["--mount", line.getvalue().removesuffix("\r\n")]


def _user(engine: Engine) -> list[str]:
    """Runs as the user who owns the weights. Under root, it stays the image's own unprivileged user."""
    if engine.is_rootless_docker:
        return ["--user", "0:0"]
    if sys.platform != "linux" or os.getuid() == 0:
        return []
    return ["--user", f"{os.getuid()}:{os.getgid()}", *(["--userns", "keep-id"] if engine.is_podman else [])]


def _gpu_options(engine: Engine) -> list[str]:
    platforms = {gpu.platform for gpu in hardware.gpus()}
    if "cuda" in platforms:
        return ["--device", "nvidia.com/gpu=all"] if engine.is_podman else ["--gpus", "all"]
    if "rocm" in platforms:
        groups = {str(path.stat().st_gid) for path in (Path(AMD_DEVICES[0]), *Path(AMD_DEVICES[1]).glob("render*"))}
        return [*(f"--device={path}" for path in AMD_DEVICES), *(f"--group-add={group}" for group in sorted(groups))]
    return []


def published(host: str, port: int) -> str:
    address = "127.0.0.1" if host == "localhost" else f"[{host}]" if ":" in host else host
    return f"{address}:{port}:{port}"


def run_options(image: Image, distribution: Distribution, is_for_gpu: bool) -> list[str]:
    """The weights come from this machine's cache, so neither the Hub nor its token is needed inside."""
    options = ["--shm-size", SHARED_MEMORY, "--cap-drop", "ALL", "--security-opt", "no-new-privileges"]
    options += ["--volume", f"{image.volume}:/data", "--env", "HF_HUB_OFFLINE=1", *_user(image.engine)]
    options += [word for name in settings_to_pass() for word in ("--env", name)]
    if image.engine.is_podman:  # SELinux would hide the mounts, and relabelling them would change the user's files
        options += ["--security-opt", "label=disable"]
    if not all(files.is_own for files in model_files.named_by(distribution)):
        options += [*_mount(model_files.hub_cache(), _HUB_MOUNT), "--env", f"HF_HUB_CACHE={_HUB_MOUNT}"]
    for place, source in folder_mounts(distribution).items():
        options += _mount(source, place)
    if is_for_gpu and getattr(distribution.provider, "device", "cpu") != "cpu":
        options += _gpu_options(image.engine)
    return options
