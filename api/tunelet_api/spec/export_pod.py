"""`spec.exportPod`: the pod without GPUs that converts a large result, once the training pods have ended."""

from tunelet_api.placement import ExportPodChoice
from tunelet_api.schema import Section
from tunelet_api.spec.values import FreeForm, Name


class ExportPod(Section):
    """When the final export gets a pod of its own, and how that pod differs from the default."""

    when: ExportPodChoice | None = None
    """`auto` uses the pod for more than 2 GiB to convert. With `never`, pod 0 converts while all pods keep their GPUs.
    `tunelet run` takes `auto` for `never`. A job with `output.publish` always uses the pod. Default: `auto`."""
    queue: Name | None = None
    """The Kueue LocalQueue for the pod. Default: the job's."""
    template: FreeForm | None = None
    """`metadata` and `spec` to merge over the pod, lists by name. Its container is `export`. It already has what
    `podTemplate` gives to `stage` and `sidecar`, apart from resources and the choice of nodes."""
