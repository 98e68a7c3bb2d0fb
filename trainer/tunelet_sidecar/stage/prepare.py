"""Prepares a run's examples and model in the work directory. The cheap checks come first, and the weights last.

A restart reuses what an earlier attempt has stored: the tokenized dataset, and the result of the preflight. It then
imports neither transformers nor torch.
"""

import logging
import shutil

from tunelet_api import identity
from tunelet_api.report import DataCounts
from tunelet_api.spec import Spec
from tunelet_api.stored import Preflight, Provenance
from tunelet_data.chat.defaults import save_tokenizer
from tunelet_data.sampler import total_steps
from tunelet_data.scoring.grading import check_references
from tunelet_data.scoring.rows import read_rows
from tunelet_pod.process import log
from tunelet_pod.workdir import Staged, WorkDir
from tunelet_sidecar.output.folders import Output
from tunelet_sidecar.stage.dataset import DatasetPipeline
from tunelet_sidecar.stage.inputs import Inputs, digest_of_test_data, fetch_inputs
from tunelet_sidecar.stage.model_files import ModelSource, stage_model
from tunelet_sidecar.stage.provenance import check_model, model_checksums, model_fingerprint
from tunelet_sidecar.stage.stored_dataset import (
    DatasetRecord,
    dataset_digest,
    fetch_dataset,
    record_dataset,
    scoring_digest,
)


def preflight_digest(work: WorkDir) -> str:
    """Returns a digest of what the preflight compares with the model: the spec, and the pod's devices and memory."""
    settings = work.job.spec.model_dump(mode="json", exclude={"run", "checkpoint"})
    gibibytes = round((work.placement.memory or 0) / 2**30)  # Nodes of one type differ in their last bytes.
    cores = [work.placement.cpus] if work.chooses_cpu_processes else []
    return identity.digest([settings, work.placement.gpus, gibibytes, *cores])


def needs_preflight(work: WorkDir, inputs: Inputs, passed: Preflight | None, has_checkpoint: bool) -> bool:
    """Whether this pod builds the model on the meta device.

    Every pod does so to read `initFrom`, unless a checkpoint replaces those weights and no grader may need their
    answers. Otherwise only pod 0 does, to validate the job, unless an earlier attempt has `passed` with the same
    settings.
    """
    if (inputs.adapter or inputs.projection) and (not has_checkpoint or work.job.spec.graders):
        return True
    return work.placement.node == 0 and (passed is None or passed.digest != preflight_digest(work))


def prepare_run(
    work: WorkDir,
    inputs: Inputs,
    earlier: Provenance | None,
    output: Output | None = None,
    runs_preflight: bool = True,
) -> tuple[Staged, list[str]]:
    """Gets the examples, validates the job and opens the weights. Returns the result, and notices.

    `earlier` is the run that this one resumes, whose model and examples it reproduces. The data is tokenized unless
    `output` holds the result. The notices about the model are in `preflight`. The caller sets `resume_step`.
    """
    spec = work.job.spec
    model = None
    if earlier:  # A new run gets the weights later, so that bad data fails fast.
        model = stage_model(work, earlier.model_revision)
        check_model(spec, model, earlier)
    pipeline = DatasetPipeline(spec, work.inputs, inputs, earlier)
    provenance = _provenance(spec, pipeline)
    digest = dataset_digest(provenance)
    stored = _fetch_if_usable(work, output, digest, inputs, resumes=earlier is not None) if output else None
    record = stored or _tokenize(work, pipeline, digest, resumes=earlier is not None)

    notices = [*inputs.notices(spec), *record.notices, *_check_scoring_rows(work, record)]
    result = None
    if runs_preflight:
        from tunelet_sidecar.stage import preflight, stop_token  # Bad data need not wait for torch's import.

        preflight.check_kernels(work)
        train_model, model_notices = preflight.preflight(work, inputs, pipeline.model.folder, record.prefix_width)
        result = Preflight(
            digest=preflight_digest(work),
            size=preflight.size_of(train_model, pipeline.model.folder, preflight.this_node(work)),
            warnings=preflight.memory_warnings(work, train_model, record.counts),
            notices=model_notices,
            cpu_processes=preflight.cpu_processes(work, train_model, record.counts),
        )
        notices = [*preflight.gpu_notices(work), *notices]
    if work.placement.node == 0:
        _log_summary(record.counts, [*result.warnings, *notices, *result.notices] if result else notices)

    model = model or stage_model(work, pipeline.model.revision)
    if result and work.placement.node == 0:
        for notice in stop_token.notices(train_model, model.folder, pipeline.tokenizer, record.stop_token):
            log.warning("%s", notice)
            result.warnings.insert(0, notice)
    provenance.model_fingerprint = model_fingerprint(spec, model, earlier)
    provenance.model_version = model.version
    staged = _staged(work, provenance, model, record)
    staged.preflight = result
    staged.test_digest = digest_of_test_data(inputs.test)
    staged.is_dataset_stored = stored is not None
    return staged, notices


def restore_run(work: WorkDir, output: Output, provenance: Provenance) -> Staged:
    """Prepares what exporting a run needs: the tokenizer and the model. It reads the data only if none is stored."""
    spec = work.job.spec
    record = fetch_dataset(work, output, dataset_digest(provenance), with_tokens=False)
    if record is None:
        inputs = fetch_inputs(spec, work.inputs, provenance.data_revisions, [provenance.data_digest])
        staged, _ = prepare_run(work, inputs, provenance, runs_preflight=False)
        return staged.model_copy(update={"provenance": provenance})
    model = stage_model(work, provenance.model_revision)
    check_model(spec, model, provenance)
    return _staged(work, provenance, model, record)


def _provenance(spec: Spec, pipeline: DatasetPipeline) -> Provenance:
    """Returns a run's provenance, without what only the weights can say."""
    settings = identity.settings(spec)
    return Provenance(
        identity=identity.digest(settings),
        settings=settings,
        model_revision=pipeline.model.revision,
        data_digest=pipeline.inputs.digest(),
        started_on=pipeline.started_on,
        model_files=model_checksums(spec, pipeline.model.folder),
        train_files=len(pipeline.inputs.train),
        data_revisions=pipeline.inputs.commits or None,
    )


def _fetch_if_usable(work: WorkDir, output: Output, digest: str, inputs: Inputs, resumes: bool) -> DatasetRecord | None:
    record = fetch_dataset(work, output, digest)
    if record is None or record.file_names != [file.name for file in inputs.files()]:
        return None
    # The other pods take pod 0's rows, even if the test data has changed since.
    follows = work.placement.node > 0 and record.scoring_digest is not None
    if not follows and scoring_digest(work.job.spec, inputs) not in (None, record.scoring_digest):
        return None
    return record if resumes or not record.is_lenient else None


def _check_scoring_rows(work: WorkDir, record: DatasetRecord) -> list[str]:
    """Refuses graders that cannot grade the scoring rows. Returns the notices about both."""
    graders = work.job.spec.graders
    if not graders:
        work.scoring_rows.unlink(missing_ok=True)  # They were stored before the graders were removed.
        return []
    return [*record.scoring_notices, *check_references(graders, read_rows(work.scoring_rows))]


def _tokenize(work: WorkDir, pipeline: DatasetPipeline, digest: str, resumes: bool) -> DatasetRecord:
    shutil.rmtree(work.prepared, ignore_errors=True)
    dataset = pipeline.write(work)
    save_tokenizer(pipeline.tokenizer, work.job.spec.data, pipeline.started_on, work.tokenizer)
    return record_dataset(work, dataset, digest, is_lenient=resumes)


def _staged(work: WorkDir, provenance: Provenance, model: ModelSource, record: DatasetRecord) -> Staged:
    return Staged(
        provenance=provenance,
        model_dir=model.folder,
        model_name=model.name,
        stop_token=record.stop_token,
        stop_text=record.stop_text,
        other_stop_tokens=record.other_stop_tokens,
        has_dialogues=record.has_dialogues,
        data=record.counts,
        prefix_width=record.prefix_width,
        total_steps=total_steps(record.counts.examples, work.job.spec.training),
        resume_step=0,
        memory=work.placement.memory,
    )


def _log_summary(counts: DataCounts, notices: list[str]) -> None:
    level = logging.WARNING if counts.truncated or counts.dropped else logging.INFO
    log.log(level, "%d rows: %d truncated, %d dropped", counts.rows, counts.truncated, counts.dropped)
    for notice in notices:
        log.warning("%s", notice)
