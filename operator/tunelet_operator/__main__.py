"""kopf's handlers. They only say which job to look at."""

import logging
import os
from typing import Any

import aiohttp
import kopf
from yarl import URL

from tunelet_api.spec import GROUP, KIND, PLURAL, VERSION
from tunelet_operator import names
from tunelet_operator.config import Config
from tunelet_operator.reconcile import Reconciler
from tunelet_operator.workers import Workers


@kopf.on.startup()
async def start(settings: kopf.OperatorSettings, memo: kopf.Memo, **_: Any) -> None:
    settings.posting.enabled = False
    settings.scanning.disabled = True  # It would need the right to watch CRDs and namespaces.
    # Without timeouts a dead connection stalls a watch in silence.
    settings.watching.server_timeout, settings.watching.client_timeout = 240, 270
    settings.watching.connect_timeout = 30
    memo.session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(30))
    memo.workers = Workers(Reconciler(memo.session, Config.model_validate_json(os.environ["TUNELET_CONFIG"])))


@kopf.on.cleanup()
async def stop(memo: kopf.Memo, **_: Any) -> None:
    memo.workers.close()
    await memo.session.close()


@kopf.on.event(GROUP, VERSION, PLURAL)
async def job_changed(event: kopf.RawEvent, body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    # Our own write of the status must not set off the next.
    if event["type"] != "MODIFIED" or body.status.get("observedGeneration") != body.meta["generation"]:
        memo.workers.wake(body.meta["namespace"], body.meta["name"])


@kopf.on.event("batch", "v1", "jobs", labels={names.UID_LABEL: kopf.PRESENT})
async def attempt_changed(body: kopf.Body, memo: kopf.Memo, **_: Any) -> None:
    for owner in body.meta.get("ownerReferences", ()):
        if owner["kind"] == KIND:
            memo.workers.wake(body.meta["namespace"], owner["name"])


if __name__ == "__main__":
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s %(message)s", level=logging.WARNING)
    logging.getLogger("tunelet").setLevel(logging.INFO)
    health = URL.build(scheme="http", host=os.environ["POD_IP"], port=8080, path="/healthz")
    kopf.run(clusterwide=True, standalone=True, liveness_endpoint=str(health))
