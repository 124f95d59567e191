import os

import pytest

import bpgpu
from bpgpu.storage.files import require_writable, write_atomically
from tests.fixtures.systems import requires_posix


def test_interrupted_write_preserves_file_and_removes_temporary(tmp_path):
    def write_and_interrupt():
        with write_atomically(path) as file:
            file.write(b"new")
            raise KeyboardInterrupt

    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_and_interrupt()
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@requires_posix
def test_write_follows_symlink_and_preserves_mode(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    path.touch(0o600)
    link.symlink_to(path)
    with write_atomically(link) as file:
        file.write(b"new")
    assert (path.read_text(), link.is_symlink()) == ("new", True)
    assert path.stat().st_mode & 0o777 == 0o600


@requires_posix
def test_write_to_pipe_does_not_replace_it(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    with write_atomically(pipe) as file:
        file.write(b"new")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"new", True)
    os.close(reader)


@pytest.mark.parametrize("name", [".", "absent/file", pytest.param("x" * 300, id="long")])
def test_require_writable_rejects_invalid_path(name, tmp_path):
    with pytest.raises(bpgpu.InputError, match="Cannot write"):
        require_writable(tmp_path / name)


@pytest.mark.skipif(not hasattr(os, "O_TMPFILE"), reason="O_TMPFILE is available only on Linux.")
def test_temporary_file_is_unlinked_during_write(tmp_path):
    with write_atomically(tmp_path / "file") as file:
        file.write(b"new")
        assert not list(tmp_path.iterdir())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["new"]


@requires_posix
@pytest.mark.parametrize("name", ["x" * 255, "表" * 85], ids=["ascii", "multibyte"])
def test_write_accepts_maximum_filename_length(name, tmp_path):
    require_writable(tmp_path / name)
    with write_atomically(tmp_path / name) as file:
        file.write(b"new")
    assert (tmp_path / name).read_text() == "new"
