"""Declares the commands and their flags. Each imports its implementation late, so that `--help` needs no torch.

Exit codes: 0 for success, 1 for a user error, 70 for a bug in Tunelet, and 128 + N when stopped by signal N.
"""

import gc
import os
import sys
import traceback
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Literal

import typer

from tunelet import Client
from tunelet_api.reasons import JobError
from tunelet_cli.arguments import (
    BaseModelUri,
    Endpoint,
    JobManifest,
    JobName,
    KubectlOption,
    Merged,
    Namespace,
    Source,
    Step,
    at_endpoint,
    refuse_credentials,
)
from tunelet_cli.extras import has_trainer_extra, require_pull_extra, require_trainer_extra
from tunelet_cli.manifest import UserError, cluster_violations, load_job, require_output
from tunelet_cli.terminal import printable, start_logging

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(version("tunelet"))
        raise typer.Exit


@app.callback()
def tunelet(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Fine-tune language models, on Kubernetes or right here."""


@app.command()
def validate(manifest: JobManifest) -> None:
    """Validate a job manifest, without reading its data or its model."""
    spec = load_job(manifest).spec
    violations = cluster_violations(spec)
    if violations:
        require_output(manifest, spec)
    if not spec.output.uri:
        print(printable(f"{manifest} is valid for a cluster whose chart sets jobDefaults.outputPrefix"))
        return
    print(printable(f"{manifest} is valid for `tunelet run` only:" if violations else f"{manifest} is valid"))
    for violation in violations:
        print(printable(f"- {violation}"))


@app.command()
def preview(
    manifest: JobManifest,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Examples to show of each source. Default: 5, or all with --json.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One line of inputIds and labels per sequence.")] = False,
    endpoint: Endpoint = None,
) -> None:
    """Show the tokenized examples, and which tokens count towards the loss."""
    refuse_credentials(endpoint)
    job = at_endpoint(load_job(manifest), endpoint)
    require_trainer_extra()
    from tunelet_cli.local.preview import show

    with chdir(manifest.parent):
        show(job.spec, limit, as_json)


@app.command()
def plan(
    manifest: JobManifest,
    gpu_memory: Annotated[
        str | None, typer.Option(help="The memory of one of the cluster's GPUs, such as 80Gi.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Another copy of the model, if model.uri is on a PVC.")] = None,
    endpoint: Endpoint = None,
) -> None:
    """Show steps, tokens and memory per process, and a layout that fits if this one does not."""
    refuse_credentials(model, endpoint)
    job = at_endpoint(load_job(manifest), endpoint)
    require_trainer_extra()
    from tunelet_pod.process import disable_bitsandbytes

    disable_bitsandbytes()
    from tunelet_cli.local.plan import show
    from tunelet_sidecar.storage import is_path

    if model and is_path(model):
        model = str(Path(model).resolve())
    with chdir(manifest.parent):
        raise typer.Exit(show(job, gpu_memory, model))


@app.command()
def run(
    manifest: JobManifest,
    cpu: Annotated[bool, typer.Option("--cpu", help="Train on the CPU, even if the job asks for GPUs.")] = False,
) -> None:
    """Train on this machine. Ctrl-C saves a checkpoint and stops; the same command then resumes."""
    job = load_job(manifest)
    require_output(manifest, job.spec)
    require_trainer_extra()
    from tunelet_cli.local.run import run_job

    raise typer.Exit(run_job(job, manifest.parent, cpu))


@app.command()
def convert(
    checkpoint: Annotated[
        str, typer.Argument(help="A checkpoints/step-N, as a path or a URI; with --merged or --gguf, or an export.")
    ],
    out: Annotated[str, typer.Argument(help="A new or empty directory.")],
    merged: Annotated[bool, typer.Option("--merged", help="Merge the adapter into its base model.")] = False,
    gguf: Annotated[Literal["f16", "q8_0"] | None, typer.Option(help="Write GGUF, with this quantization.")] = None,
    model: BaseModelUri = None,
    endpoint: Endpoint = None,
) -> None:
    """Turn a checkpoint into Hugging Face files, or into GGUF."""
    refuse_credentials(checkpoint, out, model, endpoint)
    require_trainer_extra()
    from tunelet_pod.environment import set_up_libraries, use_huge_pages
    from tunelet_pod.process import deferring_gc

    use_huge_pages()
    set_up_libraries(bitsandbytes=merged or gguf is not None)
    from tunelet_cli.results.convert import convert_folder
    from tunelet_sidecar.storage import is_path

    if not is_path(out):
        raise UserError(f"{out} must be a directory on this machine")
    with deferring_gc():
        convert_folder(checkpoint, Path(out), merged, model, endpoint, gguf)
        gc.freeze()  # Otherwise the exit spends a second on collecting the modules.
    print(printable(out))


@app.command("list")
def list_jobs(
    selector: Annotated[str | None, typer.Option("--selector", "-l", help="A label selector: team=nlp.")] = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="As for kubectl.")] = False,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """List the jobs, with their progress and scores."""
    from tunelet_cli.cluster.listing import show

    show(Client(namespace, context, kubeconfig), selector, all_namespaces)


@app.command()
def status(
    name: JobName,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Follow it to its end; exit 1 if it fails.")] = False,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Show how a job is doing, and why."""
    from tunelet_cli.cluster.status import show

    raise typer.Exit(show(Client(namespace, context, kubeconfig), name, watch))


@app.command()
def logs(
    name: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Stream across restarts until the job ends.")] = False,
    previous: Annotated[bool, typer.Option("--previous", "-p", help="Show the last attempt that crashed.")] = False,
    node: Annotated[int | None, typer.Option(min=0, help="Which pod. Default: 0, and any that has failed.")] = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Print what stage, trainer and sidecar have logged, in order."""
    from tunelet_cli.cluster import logs

    if follow and previous:
        raise UserError("give --follow or --previous, not both")
    cluster = Client(namespace, context, kubeconfig)
    if follow:
        logs.follow(cluster, name, node)
    else:
        logs.show(cluster, name, node, previous)


@app.command()
def pull(
    source: Source,
    out: Annotated[Path | None, typer.Argument(help="A new or empty directory. Default: the source's name.")] = None,
    merged: Merged = False,
    gguf: Annotated[bool, typer.Option("--gguf", help="Use gguf/ instead of final/.")] = False,
    step: Step = None,
    endpoint: Endpoint = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Download a job's result, and verify its checksums."""
    refuse_credentials(source, endpoint)
    require_pull_extra()
    from tunelet_cli.results import fetch

    out = out or Path(Path(source).name)
    with fetch.explain_unreachable_store():
        result = fetch.find(source, Client(namespace, context, kubeconfig), merged, step, endpoint, gguf)
        fetch.pull(result, out)
    print(printable(str(out)))


@app.command()
def generate(
    source: Source,
    prompts: Annotated[list[str] | None, typer.Argument(help="Default: each line of the standard input.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Show the base model's answer too.")] = False,
    system: Annotated[str | None, typer.Option(help="The system prompt. Default: the job's.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy decoding.")] = 0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without a chat template.")] = False,
    vector: Annotated[str | None, typer.Option(help="For a graphPrefix: the embedding, as a JSON list.")] = None,
    merged: Merged = False,
    step: Step = None,
    model: BaseModelUri = None,
    endpoint: Endpoint = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Try a job's result on this machine."""
    refuse_credentials(source, model, endpoint)
    require_trainer_extra()
    from tunelet_cli.results import fetch

    with fetch.explain_unreachable_store():
        result = fetch.find(source, Client(namespace, context, kubeconfig), merged, step, endpoint)
        from tunelet_cli.results import generate

        options = generate.Options(system, max_new_tokens, temperature, raw, compare, vector, owns_process=True)
        generate.generate(result, prompts or [], model, options)


@app.command()
def serve(
    source: Source,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. 0 takes a free one.")] = 8000,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="For a request that has no max_tokens.")] = 1024,
    merged: Merged = False,
    step: Step = None,
    model: BaseModelUri = None,
    endpoint: Endpoint = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Try a job's result through an OpenAI-compatible endpoint on this machine."""
    refuse_credentials(source, model, endpoint)
    require_trainer_extra()
    from tunelet_cli.results import fetch

    with fetch.explain_unreachable_store():
        result = fetch.find(source, Client(namespace, context, kubeconfig), merged, step, endpoint)
        from tunelet_cli.serve import server

        server.serve(result, model, port, max_new_tokens)


@app.command("eval")
def evaluate(
    source: Source,
    data: Annotated[list[str], typer.Argument(help="Files, folders or globs with prompts and their answers.")],
    grader: Annotated[
        list[str] | None,
        typer.Option(help="exact, number, json or toolCall; repeatable. Default: the job's, or exact."),
    ] = None,
    graders_from: Annotated[
        Path | None, typer.Option(metavar="JOB.yaml", help="Use this manifest's graders, also those in Python.")
    ] = None,
    row_format: Annotated[str | None, typer.Option("--format", help="As data.format. Default: the job's.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(help="As data.columns, such as prompt=question; repeatable. Default: the job's.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Score a fixed random sample of this many rows.")] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in an answer. Default: the job's, or 256.")
    ] = None,
    show: Annotated[int, typer.Option(min=0, help="How many of the rows that got worse to show.")] = 5,
    predictions: Annotated[Path | None, typer.Option(help="Write every row's answers and grades to this file.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print only the scores, as in scores.json.")] = False,
    merged: Merged = False,
    step: Step = None,
    model: BaseModelUri = None,
    endpoint: Endpoint = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Score a job's result against its base model, on this machine."""
    refuse_credentials(source, *data, model, endpoint)
    require_trainer_extra()
    from tunelet_cli.results import fetch

    with fetch.explain_unreachable_store():
        result = fetch.find(source, Client(namespace, context, kubeconfig), merged, step, endpoint)
        from tunelet_cli.results import evaluate

        options = evaluate.Options(
            grader_types=grader or (),
            graders_from=graders_from,
            row_format=row_format,
            columns=column or (),
            limit=limit,
            max_new_tokens=max_new_tokens,
            show=show,
            predictions=predictions,
            as_json=as_json,
            owns_process=True,
        )
        evaluate.evaluate(result, data, model, options)


@app.command()
def doctor(
    manifest: Annotated[
        Path | None, typer.Argument(metavar="[JOB.yaml]", help="Also check what this FineTuneJob needs.")
    ] = None,
    on_cluster: Annotated[
        bool, typer.Option("--cluster", help="Check the cluster instead of this machine.", rich_help_panel="Cluster")
    ] = False,
    endpoint: Endpoint = None,
    namespace: Namespace = None,
    context: KubectlOption = None,
    kubeconfig: KubectlOption = None,
) -> None:
    """Check this machine's GPUs, or a cluster, and say how to fix what is wrong."""
    from tunelet_cli.doctor import command

    refuse_credentials(endpoint)
    if endpoint and not manifest:
        raise UserError("--endpoint is for a job's bucket: give the JOB.yaml too")
    as_plugin = Path(sys.argv[0]).stem == "kubectl-tunelet"
    if on_cluster or as_plugin or namespace or context or kubeconfig:
        raise typer.Exit(command.check_cluster(Client(namespace, context, kubeconfig), manifest, endpoint))
    if not has_trainer_extra():
        raise UserError("checking this machine needs the extra [trainer]; to check a cluster, give --cluster")
    require_trainer_extra()
    raise typer.Exit(command.check_machine(manifest, endpoint))


def main() -> None:
    """Runs the command line, and turns each type of error into its exit code."""
    start_logging()
    try:
        app()
    except SystemExit as exit_request:
        # Typer exits with 2 for a wrong command line, which is a user error too.
        sys.exit(1 if exit_request.code == 2 else exit_request.code)
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except JobError as error:
        sys.exit(printable(f"error: {error.reason}: {error.message}"))
    except Exception:
        print(printable(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(os.EX_SOFTWARE)
