"""What a download takes in the cache, and deleting it."""

import shutil
from dataclasses import replace

from llama_wizard.hub.cache import repository_folder
from llama_wizard.hub.gguf_cache import stored_files
from llama_wizard.model_names import is_local, split_tag


def downloaded_bytes(model: str) -> int:
    """What a Hub model takes in the cache, over all of its revisions."""
    if is_local(model):
        return 0
    files = stored_files(model) if split_tag(model)[1] else repository_folder(model).rglob("*")
    return sum(file.stat().st_size for file in {path.resolve() for path in files if path.is_file()})


def _delete_repository(model: str) -> None:
    from huggingface_hub import scan_cache_dir

    cache = scan_cache_dir()
    ours = frozenset(repo for repo in cache.repos if repo.repo_type == "model" and repo.repo_id == model)
    commits = [revision.commit_hash for repo in ours for revision in repo.revisions]
    # A duplicate of a repository has the same commits, and would be deleted with it.
    replace(cache, repos=ours).delete_revisions(*commits).execute()
    if repository_folder(model).exists():  # a download that was cut short belongs to no revision
        shutil.rmtree(repository_folder(model))


def delete_download(model: str) -> None:
    """With a tag, the repository's other files stay, and so does a blob that one of them shares."""
    repository, tag = split_tag(model)
    if not tag:
        _delete_repository(repository)
        return
    folder, files = repository_folder(repository), stored_files(model)
    blobs = {file.resolve() for file in files}
    for file in files:
        file.unlink()
    for blob in blobs - {file.resolve() for file in folder.glob("snapshots/**/*")}:
        if blob.parent == (folder / "blobs").resolve():
            blob.unlink(missing_ok=True)
