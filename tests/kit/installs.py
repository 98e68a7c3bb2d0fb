"""Installs the programs and data that tests need beside the test cluster's tools, on first use. None needs root."""

import fcntl
import shutil
import subprocess
import sys

from devcluster.layout import Layout
from tests.kit.parts import need

AZURITE = "3.35.0"
ORAS = "oras=1.2.3"
LLAMA_CPP = "llama.cpp=9222=cpu*"
OLLAMA = "ollama=0.24.0=cpu*"
COPYING_TOOLS = ("s5cmd=2.3.0", "rclone=1.73.3")


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def _installed(name, install):
    """Returns a folder that `install` has filled, in this run or an earlier one."""
    layout = Layout()
    layout.check_owner()
    layout.root.mkdir(parents=True, exist_ok=True)
    folder = layout.root / name
    with (layout.root / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "ready").exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            (folder / "ready").touch()
    return folder


def azurite():
    """Returns the program of Azurite's blob service."""
    need(shutil.which("npm"), "npm, to install Azurite")

    def install(folder):
        _run("npm", "install", "--ignore-scripts", "--no-audit", "--no-fund", "--prefix", folder, f"azurite@{AZURITE}")

    return _installed(f"azurite-{AZURITE}", install) / "node_modules/.bin/azurite-blob"


def _unpacked(name, *packages):
    """Returns the root of some Debian packages. They are only unpacked, since installing them starts services."""
    need(shutil.which("apt-get"), f"apt-get, to download {name}")

    def install(folder):
        apt = folder / "apt"
        for part in ("lists/partial", "archives/partial"):
            (apt / part).mkdir(parents=True)
        options = (f"Dir::State::lists={apt}/lists", f"Dir::Cache={apt}", "Debug::NoLocking=true")
        apt_get = ["apt-get", "--yes", *(f"--option={option}" for option in options)]
        subprocess.run([*apt_get, "update"], capture_output=True)  # One unrelated source is enough to fail it.
        _run(*apt_get, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for package in apt.glob("archives/*.deb"):
            _run("dpkg-deb", "--extract", package, folder)
        shutil.rmtree(apt)

    return _installed(name, install)


def ceph():
    """Returns the root of Debian's Ceph packages."""
    return _unpacked("ceph", "ceph-mon", "ceph-osd", "radosgw")


def registry_tools():
    """Returns the folder of the programs docker-registry and umoci."""
    return _unpacked("registry", "docker-registry", "umoci") / "usr/bin"


def oras():
    """Returns the program oras."""
    return conda_program(ORAS, "oras")


def copying_tools():
    """Returns the folder of the programs s5cmd and rclone."""
    need(shutil.which("micromamba"), "micromamba, to install s5cmd and rclone")

    def install(folder):
        location = (f"--root-prefix={folder.parent / 'mamba'}", f"--prefix={folder / 'tools'}")
        _run("micromamba", "create", "--yes", *location, "--override-channels", "--channel=conda-forge", *COPYING_TOOLS)

    return _installed("copying-tools", install) / "tools/bin"


def conda_program(package, program):
    """Returns a program of a package from conda-forge, such as `LLAMA_CPP`."""
    need(shutil.which("micromamba"), f"micromamba, to install {package}")

    def install(folder):
        location = (f"--root-prefix={folder.parent / 'mamba'}", f"--prefix={folder / 'tools'}")
        _run("micromamba", "create", "--yes", *location, "--override-channels", "--channel=conda-forge", package)

    return _installed("-".join(package.split("=")[:2]), install) / "tools/bin" / program


def wheel(requirement):
    """Returns a wheel that is only downloaded, for the data in it."""

    def install(folder):
        _run(sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "--dest", folder, requirement)

    return next(_installed(requirement.replace("==", "-"), install).glob("*.whl"))
