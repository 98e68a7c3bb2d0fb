"""When a job takes the chart's defaults. From then on it keeps its copy, whatever becomes of the chart."""

from tunelet_api.defaults import JobDefaults, output_uri
from tunelet_api.status import Phase, Status
from tunelet_operator.resources.names import Object


def predates_defaults(status: Status, owner: Object) -> bool:
    """Returns whether a job without `output.uri` has only met an operator that knows no defaults, and fails it.

    That happens during an upgrade, which replaces the CRD first.
    """
    return status.phase is not None and status.defaults is None and output_uri(owner, None) is None


def record(status: Status, owner: Object, chart: JobDefaults, edited: bool) -> None:
    """Updates `status.defaults` and `status.outputUri`. A job that began under an earlier release gets no defaults."""
    is_new = status.phase is None or predates_defaults(status, owner)
    starts_over = edited and status.phase == Phase.FAILED and status.checkpoint is None and status.export is None
    if is_new or (starts_over and status.defaults is not None):
        status.defaults = chart
    status.output_uri = output_uri(owner, status.defaults)
