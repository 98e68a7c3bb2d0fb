"""Prepares a run's examples and model in the work directory. The cheap checks come first, and the weights last."""

import logging

from tunelet_api import identity
from tunelet_api.report import DataCounts
from tunelet_api.spec import Lora
from tunelet_api.stored import Provenance
from tunelet_data.chat.defaults import save_tokenizer
from tunelet_data.sampler import total_steps
from tunelet_pod.process import log
from tunelet_pod.workdir import Staged, WorkDir
from tunelet_sidecar.export.format import wanted_formats
from tunelet_sidecar.stage.dataset import DatasetPipeline
from tunelet_sidecar.stage.inputs import Inputs
from tunelet_sidecar.stage.model_files import stage_model
from tunelet_sidecar.stage.provenance import check_model, model_checksums, model_fingerprint


def needs_preflight(work: WorkDir, inputs: Inputs, earlier: Provenance | None) -> bool:
    """Whether this pod builds the model on the meta device.

    Every pod does so to read `initFrom`. Otherwise only pod 0 does, to validate the job. The default settings fit every
    model that loads, so a job that has them resumes without the preflight.
    """
    if inputs.adapter or inputs.projection:
        return True
    if work.placement.node != 0:
        return False
    spec = work.job.spec
    is_customized = spec.lora != Lora() or spec.loads_by_layer or spec.model.attention != "auto"
    return earlier is None or is_customized or bool(wanted_formats(spec))


def prepare_run(work: WorkDir, inputs: Inputs, earlier: Provenance | None) -> tuple[Staged, list[str]]:
    """Tokenizes the data, validates the job and opens the weights. Returns the result, and the job's notices.

    `earlier` is the run that this one resumes, whose model and examples it reproduces. The caller sets `resume_step`.
    """
    spec = work.job.spec
    model = None
    if earlier:  # A new run gets the weights later, so that bad data fails fast.
        model = stage_model(work, earlier.model_revision)
        check_model(spec, model, earlier)
    pipeline = DatasetPipeline(spec, work.inputs, inputs, earlier)
    model_files = model_checksums(spec, pipeline.model.folder)
    dataset = pipeline.write(work)
    save_tokenizer(pipeline.tokenizer, spec.data, pipeline.started_on, work.tokenizer)

    notices = dataset.notices
    train_model = None
    if needs_preflight(work, inputs, earlier):
        from tunelet_sidecar.stage import preflight, stop_token  # Bad data need not wait for torch's import.

        preflight.check_kernels(work)
        train_model, model_notices = preflight.preflight(work, dataset)
        notices = [*preflight.device_notices(work, train_model, dataset.counts), *notices, *model_notices]
    if work.placement.node == 0:
        _log_summary(dataset.counts, notices)

    model = model or stage_model(work, dataset.model.revision)
    if train_model is not None and work.placement.node == 0:
        for notice in stop_token.notices(train_model, model.folder, pipeline.tokenizer, dataset.stop_token):
            log.warning("%s", notice)
            notices.insert(0, notice)
    settings = identity.settings(spec)
    provenance = Provenance(
        identity=identity.digest(settings),
        settings=settings,
        model_revision=dataset.model.revision,
        data_digest=dataset.digest,
        started_on=pipeline.started_on,
        model_files=model_files,
        model_fingerprint=model_fingerprint(spec, model, earlier),
        model_version=model.version,
        train_files=len(inputs.train),
        data_revisions=inputs.commits or None,
    )
    staged = Staged(
        provenance=provenance,
        model_dir=model.folder,
        model_name=model.name,
        stop_token=dataset.stop_token,
        stop_text=dataset.stop_text,
        other_stop_tokens=dataset.other_stop_tokens,
        has_dialogues=dataset.has_dialogues,
        data=dataset.counts,
        prefix_width=dataset.prefix_width,
        total_steps=total_steps(dataset.counts.examples, spec.training),
        resume_step=0,
        memory=work.placement.memory,
    )
    return staged, notices


def _log_summary(counts: DataCounts, notices: list[str]) -> None:
    level = logging.WARNING if counts.truncated or counts.dropped else logging.INFO
    log.log(level, "%d rows: %d truncated, %d dropped", counts.rows, counts.truncated, counts.dropped)
    for notice in notices:
        log.warning("%s", notice)
