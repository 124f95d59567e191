import errno
from unittest import mock

import pytest
from numba.core.caching import IndexDataCacheFile

from bpgpu.runtime.jit import _SOURCE_GLOBS, compile_cached

DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "errors",
    [{"save": DISK_FULL}, {"load": DISK_FULL}, {"load": EOFError(), "flush": DISK_FULL}],
    ids=["unwritable", "unreadable", "corrupt and unwritable"],
)
def test_compile_cached_warns_on_cache_error(errors, monkeypatch, caplog):
    def double_value(value):
        return 2 * value

    for method, error in errors.items():
        monkeypatch.setattr(IndexDataCacheFile, method, mock.Mock(side_effect=error))
    assert compile_cached(double_value, 1)(21) == 42
    assert "No space left on device. Set NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.parametrize("pattern", _SOURCE_GLOBS)
def test_source_glob_matches_files(pattern, repository_root):
    """A pattern that matches no file would silently leave the cache stale after an edit."""
    assert list((repository_root / "bpgpu").glob(pattern))
