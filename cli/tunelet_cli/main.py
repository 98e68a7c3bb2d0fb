"""The commands. Exit codes: 0, 1 for the user's error, 70 for a fault of ours, 128 + N when stopped by signal N."""

import logging
import os
import sys
import traceback
from contextlib import chdir
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from tunelet_api.reasons import JobError
from tunelet_api.spec import CLUSTER_RULES
from tunelet_cli.manifest import UserError, load_job

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Manifest = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A FineTuneJob; its paths are relative to it.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("tunelet"))
        raise typer.Exit


@app.callback()
def tunelet(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune language models, on Kubernetes or right here."""


def _need_trainer() -> None:
    if not all(map(find_spec, ("boto3", "peft", "pyarrow", "torch", "transformers"))):
        raise UserError("this command needs the training libraries: install Tunelet with its extra, [trainer]")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.basicConfig(format="%(levelname)s %(message)s")


@app.command()
def validate(manifest: Manifest) -> None:
    """Check a manifest, without reading its data or its model."""
    job = load_job(manifest)
    objections = [rule.message for rule in CLUSTER_RULES if not rule.holds(job.spec)]
    print(f"{manifest} is valid" + (f" for `tunelet run` only: {'; '.join(objections)}" if objections else ""))


@app.command()
def preview(
    manifest: Manifest,
    limit: Annotated[int | None, typer.Option(min=1, help="Examples to show. Default: 5, or all with --json.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of inputIds and labels per example.")] = False,
) -> None:
    """Show which tokens are trained."""
    job = load_job(manifest)
    _need_trainer()
    from tunelet_cli.preview import show

    with chdir(manifest.parent):
        show(job.spec, limit, as_json)


@app.command()
def run(manifest: Manifest) -> None:
    """Train on this machine. Ctrl-C stores a checkpoint and stops; the same command then resumes."""
    job = load_job(manifest)
    _need_trainer()
    from tunelet_cli.run import run_job

    raise typer.Exit(run_job(job, manifest.parent))


@app.command()
def convert(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoints/step-N, as a path or s3://; with --merged, or an export.")
    ],
    out: Annotated[str, typer.Argument(help="A new or empty directory.")],
    merged: Annotated[bool, typer.Option("--merged", help="Fold the adapter into its base model.")] = False,
    model: Annotated[
        str | None, typer.Option(help="Where the base model is now: a path, s3:// or hf://name[@revision].")
    ] = None,
    endpoint: Annotated[str | None, typer.Option(help="URL of an S3-compatible store.")] = None,
) -> None:
    """Turn a checkpoint into Hugging Face files."""
    _need_trainer()
    from tunelet_cli.convert import convert_folder

    if "://" in out:
        raise UserError(f"{out} must be a directory on this machine")
    convert_folder(checkpoint, Path(out), merged, model, endpoint)
    print(out)


def main() -> None:
    try:
        app()
    except SystemExit as done:
        sys.exit(1 if done.code == 2 else done.code)  # A wrong command line is the user's error too.
    except UserError as error:
        sys.exit(f"error: {error}")
    except JobError as error:
        sys.exit(f"error: {error.reason}: {error.message}")
    except Exception:
        traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)
