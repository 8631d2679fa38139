"""Models laid out as Ollama keeps them, and the text of a GGUF's metadata."""

import hashlib
import json
from pathlib import Path

from llama_wizard.gguf.text import text_files
from llama_wizard.providers.reference.text.model_text import ModelText


def write_ollama_model(root, name, weights, config=None, **layers):
    """The manifest's path. `weights` is a file or bytes. A layer, such as `system` or `params`, is text or JSON."""

    def blob(kind, content):
        if not isinstance(content, bytes):
            content = (content if isinstance(content, str) else json.dumps(content)).encode()
        digest = hashlib.sha256(content).hexdigest()
        (root / "blobs").mkdir(parents=True, exist_ok=True)
        (root / "blobs" / f"sha256-{digest}").write_bytes(content)
        return {"mediaType": kind, "digest": f"sha256:{digest}", "size": len(content)}

    if weights is not None:
        layers["model"] = weights.read_bytes() if isinstance(weights, Path) else weights
    content = {
        "schemaVersion": 2,
        "config": blob("application/vnd.docker.container.image.v1+json", {"model_format": "gguf", **(config or {})}),
        "layers": [blob(f"application/vnd.ollama.image.{kind}", layer) for kind, layer in layers.items()],
    }
    place, _, tag = name.partition(":")
    parts = ["registry.ollama.ai", "library"][: 2 - place.count("/")]
    manifest = root.joinpath("manifests", *parts, place, tag or "latest")
    manifest.parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps(content))
    return manifest


def text_of(folder, metadata, ollama=None):
    folder.mkdir(exist_ok=True)
    for name, content in text_files(metadata, "test.gguf", ollama).items():
        (folder / name).write_text(content, "utf-8")
    return ModelText(folder)


def byte_metadata(*special, **keys):
    """A token for each byte, "ab", then <s>, </s> and these. A key is named without its "tokenizer.ggml."."""
    from tokenizers.pre_tokenizers import ByteLevel

    ordinary, special = [*sorted(ByteLevel.alphabet()), "ab"], ["<s>", "</s>", *special]
    usual = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": ordinary + special,
        "token_type": [1] * len(ordinary) + [3] * len(special),
        "merges": ["a b"],
        "bos_token_id": 257,
        "eos_token_id": 258,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in (usual | keys).items() if value is not None}
