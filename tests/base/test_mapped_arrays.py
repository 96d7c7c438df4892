"""Arrays in temporary files: private, without a name or a descriptor, freed with the array, and safe on a full disk."""

import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import nbtools as nb
from nbtools.base import mapped_arrays
from nbtools.base.mapped_arrays import find_temporary_folder, is_mapped, map_array, map_chunks

pytestmark = [pytest.mark.quick, pytest.mark.skipif(sys.platform != "linux", reason="It reads Linux's /proc.")]

MATRIX = np.arange(1500 * 1000, dtype=np.float32).reshape(1500, 1000)


def list_mapped_files(folder):
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if f" {folder}/" in line]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(mapped_arrays, "_is_in_memory", lambda device: False)
    return tmp_path


@pytest.mark.parametrize("array", [MATRIX, MATRIX.T, MATRIX[::2, 1:], MATRIX.ravel() > 9, MATRIX[None].astype("f8")])
def test_a_file_has_no_name_and_no_descriptor_and_goes_with_the_last_view(array, folder):
    descriptors = psutil.Process().num_fds()
    mapped = map_array(array)
    assert (mapped.dtype, mapped.flags.c_contiguous) == (array.dtype, True)
    assert np.array_equal(mapped, array)
    assert (list(folder.iterdir()), psutil.Process().num_fds()) == ([], descriptors)
    view = mapped[..., 1:]
    del mapped
    assert is_mapped(view) and map_array(view) is view
    assert [line.endswith("(deleted)") for line in list_mapped_files(folder)] == [True]
    del view
    assert not list_mapped_files(folder)


def test_a_write_reaches_no_other_copy(folder):
    first, second = map_chunks([MATRIX], MATRIX.nbytes, copies=2)
    first[:] = 0
    assert second.tobytes() == MATRIX.tobytes()


def test_a_folder_in_memory_is_passed_over(monkeypatch):
    in_memory = {each.mountpoint for each in psutil.disk_partitions(all=True) if each.fstype == "tmpfs"}
    if "/dev/shm" not in in_memory or not os.access("/dev/shm", os.W_OK):
        pytest.skip("There is no tmpfs to write to.")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert find_temporary_folder() in (Path("/var/tmp"), Path.home() / ".cache", None)
    monkeypatch.setattr(mapped_arrays, "_is_in_memory", lambda device: True)
    assert map_array(MATRIX) is MATRIX


def test_a_write_that_fails_halfway_is_an_error_and_leaves_nothing(folder):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MATRIX.nbytes - 1, limits[1]))
    try:
        with pytest.raises(nb.Error, match=rf"cannot be written to the disk, in {folder}: .* set TMPDIR"):
            map_array(MATRIX)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(folder.iterdir()) and not list_mapped_files(folder)
