"""Reads Llama Stack's build and run files, of every era, into the shape of ours."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Self

from llama_wizard.distributions.config import is_name, name_for
from llama_wizard.distributions.file.variables import REFERENCE, substitute, value_of
from llama_wizard.providers.coercion import ConfigError, Fault, keyword
from llama_wizard.providers.registry import config_types
from llama_wizard.providers.remote.config import OLLAMA_URL

Location = tuple[str, ...]

_MARKS = {"distribution_spec", "routing_table", "api_providers", "apis_to_serve", "image_name", "distro_name"}
_BUNDLED = ("meta_reference", "meta_reference_quantized", "vllm")
_LOCAL_SERVERS = {
    "ollama": OLLAMA_URL,
    "vllm": "http://localhost:8000/v1",
    "tgi": "http://localhost:8080/v1",
    "llama_cpp_server": "http://localhost:8080/v1",
}
# These speak OpenAI's API too. Starter files list them all, so each counts only once its key is set.
_HOSTED = {
    "cerebras": "https://api.cerebras.ai/v1",
    "fireworks": "https://api.fireworks.ai/inference/v1",
    "groq": "https://api.groq.com/openai/v1",
    "nvidia": "https://integrate.api.nvidia.com/v1",
    "openai": "https://api.openai.com/v1",
    "sambanova": "https://api.sambanova.ai/v1",
    "together": "https://api.together.xyz/v1",
}
_PLACEHOLDER_KEYS = ("", "fake")
_RENAMED = {
    "model_parallel_size": "tensor_parallel_size",
    "max_model_len": "max_seq_len",
    "max_num_seqs": "max_batch_size",
}


@dataclass(frozen=True)
class _Value:
    """A part of the file, with its place there. What is absent reads as None."""

    data: object
    location: Location = ()

    def __getitem__(self, key: str) -> "_Value":
        return self.fields().get(key, _Value(None, self.location))

    def __bool__(self) -> bool:
        return bool(self.data)

    def __or__(self, other: Self) -> Self:
        return self if self else other

    def fields(self) -> dict[str, "_Value"]:
        items = self.data.items() if isinstance(self.data, dict) else ()
        return {keyword(key): _Value(value, (*self.location, key)) for key, value in items}

    def items(self) -> list["_Value"]:
        if isinstance(self.data, list):
            return [_Value(item, (*self.location, str(index))) for index, item in enumerate(self.data)]
        return [self] if self else []

    def text(self) -> str:
        """Empty if it is absent or null, or if its variable is unset."""
        try:
            text = substitute(self.data) if isinstance(self.data, str) else None
        except ValueError:
            return ""
        return "" if text in (None, "null") else str(text)


@dataclass(frozen=True)
class _Entry:
    """One of the file's inference providers."""

    value: _Value
    config: _Value
    id: str
    type: str

    @property
    def kind(self) -> str:
        return keyword(self.type.rpartition("::")[2])

    @property
    def is_remote(self) -> bool:
        return keyword(self.type).startswith("remote")

    @property
    def key(self) -> _Value:
        return self.config["api_key"] | self.config["api_token"]

    @property
    def url(self) -> _Value:
        return self.config["base_url"] | self.config["url"]

    @property
    def is_hosted(self) -> bool:
        return self.is_remote and self.kind in _HOSTED

    def is_usable(self) -> bool:
        if not self.is_remote:
            return self.kind in _BUNDLED
        reference = REFERENCE.fullmatch(str(self.key.data))
        has_key = bool(value_of(reference["name"]) if reference else self.key)
        return self.kind in _LOCAL_SERVERS or (self.is_hosted and has_key)


@dataclass
class Imported:
    """A distribution's data, with its variables still to fill in."""

    data: dict[str, object] = field(default_factory=dict)
    origins: dict[Location, Location] = field(default_factory=dict)  # where in the file each part came from
    notes: list[str] = field(default_factory=list)

    def put(self, location: Location, source: _Value, data: object = None) -> None:
        section = self.data.setdefault(location[0], {}) if len(location) > 1 else self.data
        assert isinstance(section, dict)
        section[location[-1]] = source.data if data is None else data
        self.origins[location] = source.location

    def note(self, text: str, names: list[str]) -> None:
        if names:
            self.notes.append(f"{text}: {', '.join(dict.fromkeys(names))}.")


def is_llama_stack(data: object) -> bool:
    root = _Value(data)
    return not root["provider"] and bool(_MARKS & root.fields().keys() or root["providers"]["inference"])


def _providers(root: _Value) -> _Value:
    if root["routing_table"]["inference"]:
        return root["routing_table"]
    return root["distribution_spec"]["providers"] | root["providers"] | root["api_providers"] | root["provider_map"]


def _entries(inference: _Value) -> Iterator[_Entry]:
    """The inference providers that are enabled."""
    for item in inference.items():
        kind = (item["provider_type"] | item["provider_id"] | item).text()
        name = item["provider_id"].text() if "provider_id" in item.fields() else kind
        if kind and name not in ("", "__disabled__"):
            # The first files had the settings flat, beside the provider's name.
            yield _Entry(item, item["config"] if "config" in item.fields() else item, name, kind)


def _choose(inference: _Value, imported: Imported) -> _Entry:
    entries = list(_entries(inference))
    usable = [entry for entry in entries if entry.is_usable()]
    # A hosted service whose address the file leaves out is the last resort.
    chosen = min(usable, key=lambda entry: entry.is_hosted and not entry.url.text(), default=None)
    others = [entry.type for entry in entries if entry is not chosen]
    if chosen:
        imported.notes.append(f"This is a Llama Stack file. Its provider {chosen.type} is used.")
        imported.note("Other inference providers, left out", others)
        return chosen
    switches = [
        match["name"]
        for item in inference.items()
        if keyword(item["provider_type"].text()).removeprefix("remote::") in _LOCAL_SERVERS
        and (match := REFERENCE.fullmatch(str(item["provider_id"].data)))
    ]
    if not switches:
        keys = (REFERENCE.fullmatch(str(entry.key.data)) for entry in entries if entry.is_hosted)
        switches = [key["name"] if key else "its api_key" for key in keys]
    found = f" It has {', '.join(others)}." if others else ""
    fix = f"Set {' or '.join(switches)}." if switches else "Add meta-reference, remote::ollama, vllm or tgi."
    raise ConfigError([Fault(inference.location, f"No text provider that we can run is enabled.{found} {fix}")])


def _model(root: _Value, entry: _Entry) -> _Value:
    if entry.config["checkpoint_dir"].text():
        return entry.config["checkpoint_dir"]
    listed = (root["models"] | root["registered_resources"]["models"]).items()
    registered = [
        model["provider_model_id"] if model["provider_model_id"].text() else model["model_id"]
        for model in listed
        if keyword(model["model_type"].text()) in ("", "llm")
        and (not model["provider_id"] or model["provider_id"].text() == entry.id)
    ]
    candidates = [entry.config["model"], *registered, *entry.value["routing_key"].items()]
    return next(filter(None, candidates), _Value(None, entry.value.location))


def _put_bundled(entry: _Entry, imported: Imported) -> set[str]:
    """Returns the settings that it read."""
    kind = "vllm" if entry.kind == "vllm" else "reference"
    imported.put(("provider", "type"), entry.value, kind)
    imported.put(("provider", "quantization"), entry.config, "bf16")
    read = {"model", "checkpoint_dir"}
    for key, value in entry.config.fields().items():
        ours = _RENAMED.get(key, key)
        if key == "quantization" and value["type"]:
            value = value["type"]
        if ours == "tensor_parallel_size" and value.text() in ("0", "1"):
            read.add(key)
        elif key not in read and ours in config_types()[kind].model_fields.keys() - {"type"} and value:
            imported.put(("provider", ours), value)
            read.add(key)
    return read


def _put_remote(entry: _Entry, imported: Imported) -> set[str]:
    imported.put(("provider", "type"), entry.value, "remote")
    reference = REFERENCE.fullmatch(str(entry.url.data))
    host, port = entry.config["host"].text(), entry.config["port"].text()
    if url := entry.url.text().rstrip("/") or (f"http://{host}:{port}" if host and port else ""):
        if entry.is_hosted and _HOSTED[entry.kind].startswith(f"{url}/"):  # older files give only the host
            url = _HOSTED[entry.kind]
        imported.put(("provider", "base_url"), entry.url, url if url.endswith("/v1") else f"{url}/v1")
    elif entry.url and not (reference and reference["form"]):  # its variable has to be set
        imported.put(("provider", "base_url"), entry.url)
    else:
        imported.put(("provider", "base_url"), entry.config, (_LOCAL_SERVERS | _HOSTED)[entry.kind])
    key = REFERENCE.fullmatch(str(entry.key.data))
    if key and key["form"] in (":", ":=") and key["text"] in _PLACEHOLDER_KEYS:
        imported.put(("provider", "api_key"), entry.key, f"${{env.{key['name']}:=}}")
    elif entry.key and entry.key.data not in _PLACEHOLDER_KEYS:
        imported.put(("provider", "api_key"), entry.key)
    return {"model", "base_url", "url", "host", "port", "api_key", "api_token"}


def _put_general(root: _Value, entry: _Entry, imported: Imported) -> None:
    name = root["name"] | root["image_name"] | root["distro_name"]
    text = name.text() or entry.kind.replace("_", "-")
    imported.put(("name",), name, text if is_name(text) else name_for(text))
    if image_type := root["image_type"]:
        imported.put(("environment",), image_type, "docker" if keyword(image_type.text()) == "container" else None)
    elif root["conda_env"] | root["docker_image"] | root["container_image"]:
        imported.notes.append("Its conda environment or image is not used. `--environment` builds one of ours.")
    if port := root["server"]["port"]:
        imported.put(("server", "port"), port)
    others = [key for key, value in root["server"].fields().items() if value and key != "port"]
    imported.note("Server settings, left out", others)


def import_file(data: object) -> Imported:
    root, imported = _Value(data), Imported()
    providers = _providers(root)
    entry = _choose(providers["inference"], imported)
    imported.origins["provider",] = entry.value.location
    imported.put(("provider", "model"), _model(root, entry))
    read = (_put_remote if entry.is_remote else _put_bundled)(entry, imported) | {"provider_id", "provider_type"}
    unread = [key for key, value in entry.config.fields().items() if value and key not in read]
    imported.note("Its settings, left out", unread)
    apis = [api.text() for api in (root["apis"] | root["apis_to_serve"]).items()] + list(providers.fields())
    imported.note("Only inference is served. APIs left out", [api for api in apis if api not in ("", "inference")])
    _put_general(root, entry, imported)
    return imported
