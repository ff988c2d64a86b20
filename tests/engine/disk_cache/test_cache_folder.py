import errno
import os
import stat

import numpy as np
import pytest

from tercet_engine.disk_cache.cache_folder import OVERHEAD, CacheFolder


def noise(size, seed=0):
    return np.random.default_rng(seed).integers(0, 256, size, np.uint8)


@pytest.mark.parametrize("sizes", [[1], [0, 2**22], [5, 2**23, 0, 2**22 - 5, 7]])
def test_an_entry_comes_back_whole_and_is_private(tmp_path, sizes):
    (path := tmp_path / "cache").mkdir(0o777)
    folder, parts = CacheFolder(path, 2**30), [noise(size, size) for size in sizes]
    assert folder.write("a", parts)
    assert np.array_equal(folder.read("a"), np.concatenate(parts))
    assert [stat.S_IMODE(p.stat().st_mode) for p in (path, *path.iterdir())] == [0o700, 0o600]


def test_a_damaged_or_misplaced_entry_is_dropped(tmp_path):
    folder = CacheFolder(tmp_path, 2**30)
    folder.write("a", [noise(2**23)])
    whole = (tmp_path / "a.entry").read_bytes()
    flipped = (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in (7, 9, 99, 2**23))
    for name, content in ("b", whole), *(("a", each) for each in (b"", whole[:-1], *flipped)):
        (tmp_path / f"{name}.entry").write_bytes(content)
        assert folder.read(name) is None
        assert name not in folder


def test_the_least_recently_used_go_first_and_other_files_never(tmp_path):
    folder = CacheFolder(tmp_path, 3 * (100 + OVERHEAD))
    for name in "notes.txt", "old.partial":
        (tmp_path / name).write_text("x")
        os.utime(tmp_path / name, (0, 0))
    for name in "abc":
        folder.write(name, [noise(100)])
    folder.touch("acb")
    assert folder.make_room(100 + OVERHEAD, keep="b")
    assert not folder.make_room(folder.limit + 1)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.entry", "b.entry", "notes.txt"]


def test_a_write_that_is_given_up_leaves_the_old_entry(tmp_path):
    folder = CacheFolder(tmp_path, 2**30)
    folder.write("a", [noise(9)])
    with pytest.raises(ZeroDivisionError):
        folder.write("a", [noise(99)], lambda: 1 / 0)
    assert [path.name for path in tmp_path.iterdir()] == ["a.entry"]
    assert np.array_equal(folder.read("a"), noise(9))


def test_a_lowered_limit_holds_at_once_but_spares_a_write_in_progress(tmp_path):
    for name in "abc":
        CacheFolder(tmp_path, 2**30).write(name, [noise(100)])
    folder = CacheFolder(tmp_path, 2**30)
    assert folder.write("d", [noise(2**23)], check=lambda: CacheFolder(tmp_path, 200))
    assert [path.name for path in tmp_path.iterdir()] == ["d.entry"]


def test_what_a_killed_writer_has_just_left_gives_way_before_any_entry(tmp_path):
    folder = CacheFolder(tmp_path, 2 * (100 + OVERHEAD))
    folder.write("a", [noise(100)])
    (tmp_path / "killed.partial").write_bytes(bytes(150))
    assert folder.make_room(100 + OVERHEAD)
    assert [path.name for path in tmp_path.iterdir()] == ["a.entry"]


def test_a_disk_that_fills_up_gives_one_line_and_leaves_nothing(tmp_path, caplog):
    def fill_up():
        raise OSError(errno.ENOSPC, "No space left on device")

    folder = CacheFolder(tmp_path, 2**30)
    assert not any(folder.write(name, [noise(100)], fill_up) for name in "ab")
    assert (len(caplog.text.splitlines()), [*tmp_path.iterdir()]) == (1, [])


def test_nothing_is_evicted_for_an_entry_that_the_disk_has_no_room_for(tmp_path):
    folder = CacheFolder(tmp_path, 2**60)
    folder.write("a", [noise(100)])
    assert not folder.make_room(2**60)
    assert "a" in folder
