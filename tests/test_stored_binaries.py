"""A stored binary of a user's compiler is used only if nobody else could have written it, and it is whole."""

import grp
import os
import pickle

import pytest
import torch

import smarttune
from smarttune.store.binaries import kept_binaries

CONFIG = {"TILE": 64}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def open_store(monkeypatch, tmp_path):
    """A store that others can reach. pytest's own folders would shield it, so they seem to be open."""
    real_stat, shields = os.stat, {tmp_path, *tmp_path.parents}

    def seemingly_open(path, **options):
        found = real_stat(path, **options)
        return os.stat_result((found.st_mode | 0o011, *found[1:])) if path in shields else found

    monkeypatch.setattr(type(tmp_path), "stat", seemingly_open)
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


def binaries():
    return kept_binaries("gemm", "its compiler")


def write_library(folder):
    (folder / "lib").mkdir()
    (folder / "lib" / "gemm.so").write_bytes(b"machine code")
    return folder / "lib" / "gemm.so"


def build():
    return pickle.loads(binaries().build(CONFIG, write_library))


def test_a_whole_binary_is_read_again_whatever_loading_has_added():
    library = build()
    (library.parent / "loaded.log").write_text("once")
    assert pickle.loads(binaries().read(CONFIG)) == library
    assert binaries().read({"TILE": 128}) is None


@pytest.mark.parametrize("name", [".artifact.pickle", "lib/gemm.so"])
@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?", None])
def test_a_damaged_file_is_noticed(name, damage):
    build()
    path = binaries().folder_of(CONFIG) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert binaries().read(CONFIG) is None
    assert build().read_bytes() == b"machine code" and binaries().read(CONFIG)


def test_a_file_that_compile_wrote_elsewhere_is_checked_too(tmp_path):
    (tmp_path / "elsewhere.so").write_text("code")
    binaries().build(CONFIG, lambda _: {"files": [str(tmp_path / "elsewhere.so")], "source": "\0" + "x" * 5000})
    assert binaries().read(CONFIG)
    (tmp_path / "elsewhere.so").write_text("co")
    assert binaries().read(CONFIG) is None


@pytest.mark.parametrize("name", [".", ".artifact.pickle", "lib", "lib/gemm.so"])
def test_what_someone_else_could_have_written_is_not_read(name):
    build()
    (binaries().folder_of(CONFIG) / name).chmod(0o777)
    assert binaries().has_record(CONFIG) and binaries().read(CONFIG) is None
    assert build() and binaries().read(CONFIG)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_what_someone_else_owns_is_not_read():
    os.chown(build(), 12345, -1)
    assert binaries().read(CONFIG) is None


@pytest.mark.parametrize("name", [".artifact.pickle", "lib/gemm.so"])
def test_an_earlier_releases_binary_is_read_unless_it_is_empty(name):
    library, folder = build(), binaries().folder_of(CONFIG)
    (folder / ".digests.json").unlink()
    assert pickle.loads(binaries().read(CONFIG)) == library
    (folder / name).write_bytes(b"")
    assert binaries().read(CONFIG) is None


def test_a_link_to_another_configs_binary_is_replaced_and_not_followed():
    library, other = build(), {"TILE": 128}
    binaries().folder_of(other).symlink_to(binaries().folder_of(CONFIG))
    assert binaries().read(other) is None
    assert pickle.loads(binaries().build(other, write_library)) != library
    assert binaries().read(CONFIG)


@pytest.mark.parametrize(("mode", "is_used"), [(0o755, True), (0o1777, True), (0o777, False), (0o757, False)])
def test_binaries_stay_out_of_a_store_that_others_can_write(open_store, tmp_path, mode, is_used):
    open_store.chmod(mode)
    assert build().is_relative_to(open_store if is_used else tmp_path / "cache")
    assert binaries().read(CONFIG)


@pytest.mark.parametrize("members", [[], ["a colleague"]])
def test_a_umask_of_002_shares_the_store_only_with_a_groups_other_members(open_store, monkeypatch, members):
    own = grp.struct_group((open_store.owner(), "", open_store.stat().st_gid, members))
    monkeypatch.setattr(grp, "getgrgid", lambda _: own)
    open_store.chmod(0o775)
    assert build().is_relative_to(open_store) == (not members)


def test_a_link_out_of_the_store_counts_as_where_it_leads(open_store, tmp_path):
    (tmp_path / "public").mkdir()
    (tmp_path / "public").chmod(0o777)
    (open_store / "binaries").symlink_to(tmp_path / "public")
    assert build().is_relative_to(tmp_path / "cache")


def test_a_check_makes_no_folder(empty_store):
    assert kept_binaries("gemm", "its compiler", may_write=False) is None
    assert not empty_store.exists()
    build()
    assert kept_binaries("gemm", "its compiler", may_write=False).read(CONFIG)


def test_choose_builds_again_what_was_cut_off_or_planted(empty_store, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "planted",)

    def write_factor(config, folder):
        (folder / "factor").write_text("25")
        return folder / "factor"

    def launch():
        offered = smarttune.Implementation(
            "fill", write_factor, lambda path: lambda out: out.fill_(int(path.read_text())), version="1"
        )
        out = torch.zeros(4)
        smarttune.choose([offered], {"out": out}).launch(out)
        return out.tolist()

    assert launch() == [25] * 4
    (factor,) = empty_store.rglob("factor")
    built = factor.stat().st_mtime_ns
    assert launch() == [25] * 4 and factor.stat().st_mtime_ns == built
    factor.write_text("2")
    assert launch() == [25] * 4
    factor.with_name(".artifact.pickle").write_bytes(pickle.dumps(Planted()))
    assert launch() == [25] * 4 and not (tmp_path / "planted").exists()
