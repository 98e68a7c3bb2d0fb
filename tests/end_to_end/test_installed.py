"""The package as users install it. It borrows its dependencies from this environment, to avoid a second torch."""

import shutil
import site
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.kit import results
from tests.kit.local import write_job
from tests.kit.parts import CHECKOUT

pytestmark = pytest.mark.slow


def call(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in call("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT).splitlines():
        if (CHECKOUT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, folder / name)
    call("git", "init", cwd=folder)
    call("git", "add", ".", cwd=folder)
    call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "Test", cwd=folder)
    return folder


def install(requirement, environment):
    """Installs into a new virtual environment, and returns its site-packages."""
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    python = environment / "bin/python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    # Python skips the .pth files of a folder that a .pth file names, so the editable install stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    options = ["--no-deps", "--no-build-isolation", "--ignore-installed"]
    call(python, "-m", "pip", "install", *options, requirement, cwd=environment)
    where = call(python, "-c", "import tunelet_trainer; print(tunelet_trainer.__file__)", cwd=environment)
    assert where.startswith(str(packages))
    assert not list(packages.rglob("*simulat*"))
    return packages


def installed_files(packages):
    """Returns the contents of Tunelet's packages, and its commands."""
    paths = [
        *packages.glob("tunelet/**/*"),
        *packages.glob("tunelet_*/**/*"),
        *packages.glob("tunelet-*.dist-info/entry_points.txt"),
    ]
    files = [path for path in paths if path.is_file() and path.suffix != ".pyc"]
    return {path.relative_to(packages): path.read_bytes() for path in files}


def test_the_wheel_runs_outside_the_checkout_and_git_installs_the_same(repository, tiny_model, tiny_data, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, repository)
    (wheel,) = tmp_path.glob("*.whl")
    from_wheel = install(wheel, tmp_path / "wheel")
    from_git = install(f"git+{repository.as_uri()}", tmp_path / "git")
    job = write_job(tmp_path / "a job", tiny_model, tiny_data)
    (job.parent / "json.py").write_text("raise SystemExit('a file beside the manifest was imported')")

    final = call(tmp_path / "wheel/bin/tunelet", "run", job, cwd=tmp_path).strip()

    results.load_strictly(tiny_model, Path(final))
    assert (from_wheel / "tunelet/py.typed").exists()
    assert installed_files(from_git) == installed_files(from_wheel)
    for environment in ("wheel", "git"):
        assert "valid" in call(tmp_path / environment / "bin/kubectl-tunelet", "validate", job, cwd=tmp_path)
