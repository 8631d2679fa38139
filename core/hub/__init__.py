"""Finds a model's files on disk, and downloads the missing ones into the Hugging Face cache.

huggingface_hub is slow to import, so it is imported only where the network is used.
"""

from llama_wizard.hub.cache import cache_folder, cached_configs, mark_complete
from llama_wizard.hub.failures import (
    ModelGatedError,
    ModelNotFoundError,
    ModelUnreachableError,
    retrying,
    talking_to_hub,
)
from llama_wizard.hub.fetching import (
    fetch,
    fetch_adapter,
    fetch_code,
    fetch_config,
    fetch_file,
    fetch_task,
    find_adapter,
    find_on_disk,
    find_task,
    list_files,
)
from llama_wizard.hub.freeing import delete_download, downloaded_bytes
from llama_wizard.hub.gguf_cache import find_download, find_gguf, ggufs_on_disk
from llama_wizard.hub.gguf_fetching import gguf_choices
from llama_wizard.hub.progress import Progress, ignore_progress
from llama_wizard.hub.ranges import read_range
from llama_wizard.hub.repairing import repair

__all__ = [
    "ModelGatedError",
    "ModelNotFoundError",
    "ModelUnreachableError",
    "Progress",
    "cache_folder",
    "cached_configs",
    "delete_download",
    "downloaded_bytes",
    "fetch",
    "fetch_adapter",
    "fetch_code",
    "fetch_config",
    "fetch_file",
    "fetch_task",
    "find_adapter",
    "find_download",
    "find_gguf",
    "find_on_disk",
    "find_task",
    "gguf_choices",
    "ggufs_on_disk",
    "ignore_progress",
    "list_files",
    "mark_complete",
    "read_range",
    "repair",
    "retrying",
    "talking_to_hub",
]
