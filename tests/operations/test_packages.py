"""What deploy/package makes runs wherever it is put, on its own copy of MLX."""

import re
import stat
from pathlib import Path

import pytest

from load import complete
from processes import BINARY, DEPLOY, run, try_to

WHEEL_LIBRARIES = re.compile(r"/\S*/lib(?:mlx|blas|lapack|gfortran|quadmath)[^/\s]*$", re.MULTILINE)


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    out = tmp_path_factory.mktemp("packages")
    made = run(DEPLOY / "package", "--binary", BINARY, "--out", out).splitlines()
    assert sorted(out.iterdir()) == sorted(map(Path, made))
    return dict(zip(("tarball", "deb"), made, strict=True))


@pytest.fixture(scope="module")
def unpacked_deb(packages, tmp_path_factory):
    root = tmp_path_factory.mktemp("deb")
    run("dpkg-deb", "--extract", packages["deb"], root)
    return root


def assert_self_contained(serve, model, binary, prefix):
    daemon = serve(model, binary=binary, env={}, cwd="/")
    complete(daemon.url, "Hello", tokens=8)
    # The build's own copy of MLX is still on this machine, so serving alone would prove nothing.
    mapped = set(WHEEL_LIBRARIES.findall(Path(f"/proc/{daemon.child.pid}/maps").read_text()))
    assert str(prefix / "lib/slabserve/mlx/lib/libmlx.so") in mapped
    assert all(Path(library).is_relative_to(prefix) for library in mapped), mapped
    assert "Apple" in (prefix / "share/doc/slabserve-cpu/LICENSE.mlx").read_text()


def test_the_tarball_serves_when_moved_and_linked_to(packages, serve, llama, tmp_path):
    run("tar", "-xf", packages["tarball"], "-C", tmp_path)
    (unpacked,) = tmp_path.iterdir()
    moved = unpacked.rename(tmp_path / "moved")
    link = tmp_path / "slabserve"
    link.symlink_to(moved / "bin/slabserve")
    assert_self_contained(serve, llama, link, moved)


def test_the_deb_serves(unpacked_deb, serve, llama):
    assert_self_contained(serve, llama, unpacked_deb / "usr/bin/slabserve", unpacked_deb / "usr")


def test_the_debs_unit_is_valid(unpacked_deb, tmp_path):
    text = (unpacked_deb / "lib/systemd/system/slabserve.service").read_text()
    unit = tmp_path / "slabserve.service"
    unit.write_text(text.replace("=/usr/bin/slabserve", f"={unpacked_deb}/usr/bin/slabserve"))
    verified = try_to("systemd-analyze", "verify", unit)
    # A misspelt setting is only a warning.
    assert verified.returncode == 0 and unit.name not in verified.stderr, verified.stderr
    # In tenths: an exposure of at most 1.5 out of 10.
    run("systemd-analyze", "security", "--offline=true", "--threshold=15", unit)


def test_the_debs_secrets_are_private(unpacked_deb):
    assert stat.S_IMODE((unpacked_deb / "etc/default/slabserve").stat().st_mode) == 0o600


def test_the_cpu_library_is_not_packed_as_cuda(tmp_path):
    refused = try_to(DEPLOY / "package", "--cuda", "--binary", BINARY, "--out", tmp_path)
    assert refused.returncode != 0 and "is not MLX's cuda wheel" in refused.stderr
    assert not list(tmp_path.iterdir())
