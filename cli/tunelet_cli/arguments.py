"""The arguments and options that several commands share, and the check that none of them contains a secret."""

import re
from pathlib import Path
from typing import Annotated

import typer
from pydantic import ValidationError

from tunelet_api.schema import explain
from tunelet_api.spec import FineTuneJob
from tunelet_api.spec.values import has_credentials
from tunelet_cli.manifest import UserError

JobManifest = Annotated[Path, typer.Argument(metavar="JOB.yaml", help="A FineTuneJob; its paths are relative to it.")]
JobName = Annotated[str, typer.Argument(help="A FineTuneJob on the cluster.")]
Source = Annotated[str, typer.Argument(help="A job's name; or an output, or a folder of one, as a path or a URI.")]
Merged = Annotated[bool, typer.Option("--merged", help="Use merged/ instead of final/.")]
Step = Annotated[int | None, typer.Option(min=1, help="Use that step's export instead of final/.")]
Endpoint = Annotated[str | None, typer.Option(help="URL of the object store, such as an S3-compatible one.")]
BaseModelUri = Annotated[
    str | None, typer.Option(help="Where the base model is now: a path, a URI in a bucket or hf://name[@revision].")
]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.", rich_help_panel="Cluster")]
KubectlOption = Annotated[str | None, typer.Option(help="As for kubectl.", rich_help_panel="Cluster")]

# As in hf://gpt2@main, where the part before the @ is no user name. Hugging Face tokens begin with hf_.
_HUB_NAME_WITH_REVISION = re.compile(r"hf://(?!hf_)[\w.-]+@")


def refuse_credentials(*uris: str | None) -> None:
    """Raises if a URI contains credentials, which messages would otherwise print."""
    for uri in uris:
        if uri and has_credentials(uri) and not _HUB_NAME_WITH_REVISION.match(uri):
            raise UserError("a URI must hold no credentials; use the AWS_, GOOGLE_ or AZURE_ variables, and HF_TOKEN")


def at_endpoint(job: FineTuneJob, endpoint: str | None) -> FineTuneJob:
    """Returns the job with `--endpoint` in place of its `storage.endpoint`."""
    if not endpoint:
        return job
    document = job.plain()
    document["spec"]["storage"]["endpoint"] = endpoint
    try:
        return FineTuneJob.model_validate(document)
    except ValidationError as error:
        raise UserError(f"--endpoint: {explain(error)}") from None
