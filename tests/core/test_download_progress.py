from types import SimpleNamespace

import huggingface_hub
import pytest

from llama_wizard import hub


def test_a_xet_download_drives_one_bar_that_never_goes_back(monkeypatch):
    """Xet carries the real Hub's weights. Its protocol is beyond the fake Hub, so this feeds its reporter."""
    xet = pytest.importorskip("huggingface_hub.utils._xet_progress_reporting")

    def download(model, filename, revision, tqdm_class):
        with xet.XetDownloadProgressReporter(
            reconstruction_desc="", total=100, log_level=0, tqdm_class=tqdm_class
        ) as bar:
            for received, written in ((30, 0), (60, 20), (80, 50), (80, 100)):
                report = SimpleNamespace(
                    total_bytes=100,
                    total_bytes_completed=written,
                    total_transfer_bytes_completed=received,
                    total_bytes_completion_rate=1,
                    total_transfer_bytes_completion_rate=1,
                )
                bar.update_progress(report)
        return filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    seen = []
    hub._download("acme/tiny", None, "weights", lambda task, done, total: seen.append((done, total)))
    assert seen == sorted(seen)
    assert set(seen) == {(30, 100), (60, 100), (80, 100), (100, 100)}
