"""The operator's entry point. kopf only runs the watches, whose events its handlers forward to the informer."""

import gc
import itertools
import os
import sys
from typing import Any

import kopf

from tunelet_api.spec import GROUP
from tunelet_operator.config import Config
from tunelet_operator.runtime.client import RESOURCES
from tunelet_operator.runtime.informer import WATCHED
from tunelet_operator.runtime.logs import start_logging
from tunelet_operator.runtime.manager import Manager


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """Keeps kopf from copying every watched object to compute diffs, which none of our handlers uses."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    """Configures kopf and starts the manager. It returns, and the watches begin, once this replica is the leader."""
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffBase(prefix=GROUP)
    # With the default name, kopf would remove another kopf operator's finalizer from our pods.
    settings.persistence.finalizer = f"{GROUP}/unused"
    settings.scanning.disabled = True  # Scanning needs the permission to watch CRDs and namespaces.
    # Without timeouts, a dead connection silently stalls a watch.
    settings.watching.server_timeout = 240
    settings.watching.client_timeout = 270
    settings.watching.connect_timeout = 30
    # kopf exits when its backoffs run out, for example after a listed namespace was deleted along with its Role.
    settings.networking.error_backoffs = itertools.repeat(5)
    # A handler's filters run on the client, so kopf would receive every pod of the cluster.
    server_side = {
        "labelSelector": settings.watching.label_selectors,
        "fieldSelector": settings.watching.field_selectors,
    }
    for kind, selectors in WATCHED.items():
        for name, selector in selectors.items():
            server_side[name][RESOURCES[kind]] = selector
    memo.manager = Manager(memo.config, os.environ["POD_NAME"])
    await memo.manager.start(os.environ["POD_IP"])


@kopf.on.login()
def log_in(**kwargs: Any) -> kopf.ConnectionInfo | None:
    """Uses the pod's service account. Left to itself, kopf would import the `kubernetes` package for that."""
    return kopf.login_with_service_account(**kwargs)


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    """Stops the manager, which releases the Lease."""
    await memo.manager.stop()


async def changed(*, event: kopf.RawEvent, memo: kopf.Memo, param: str = "", **_: Any) -> None:
    """Forwards a watch event to the informer. `param` is the object's kind."""
    memo.manager.informer.on_watch_event(param, event["object"], deleted=event["type"] == "DELETED")


if __name__ == "__main__":
    config = Config.model_validate_json(os.environ["TUNELET_CONFIG"])
    # The API server accepts JSON that is 10,000 levels deep, and one such job must not crash the operator.
    sys.setrecursionlimit(25_000)
    gc.freeze()
    gc.set_threshold(50_000)  # The cache is large and has no cycles, and each full collection walks all of it.
    start_logging(config.log_format)
    for kind in WATCHED:
        kopf.on.event(*RESOURCES[kind], id=kind, param=kind)(changed)
    memo = kopf.Memo(config=config)
    kopf.run(clusterwide=not config.namespaces, namespaces=config.namespaces, standalone=True, memo=memo)
