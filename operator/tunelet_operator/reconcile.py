"""One pass over one job: observe, decide, apply, write the status once, then emit events."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError
from yarl import URL

from tunelet_api.report import STATUS_PORT, Report
from tunelet_api.spec import KIND
from tunelet_api.status import Phase
from tunelet_operator import names
from tunelet_operator.config import Config
from tunelet_operator.decide import decide, refused
from tunelet_operator.events import events_for
from tunelet_operator.kube import ApiError, Kube
from tunelet_operator.names import Object
from tunelet_operator.observed import Observed, has_started, index_of, state_of

log = logging.getLogger("tunelet")

_MAX_REPORT_BYTES = 16384


class Reconciler:
    def __init__(self, session: aiohttp.ClientSession, config: Config) -> None:
        self._session, self._kube, self._config = session, Kube(session), config

    async def __call__(self, namespace: str, name: str) -> float | None:
        """Seconds until the job is worth another look, or None when only an edit can change it."""
        owner = await self._kube.get(KIND, namespace, name)
        if owner is None or "deletionTimestamp" in owner["metadata"]:
            return None
        seen = await self._observe(owner)
        plan = decide(seen, self._config)
        for job in plan.delete:
            await self._kube.delete_job(job)
        for child in plan.create:
            try:
                await self._kube.create(child)
            except ApiError as error:
                if error.code not in (400, 403, 409, 422):
                    raise
                refused(plan, child["kind"], error.code, str(error))
                break
        if plan.status.plain() != owner.get("status"):
            await self._kube.write_status(owner, plan.status.plain())
            for event in events_for(owner, plan.status, seen.now):
                log.info("%s/%s: %s: %s", namespace, name, event["reason"], event["message"])
                with suppress(ApiError):  # The status has it all.
                    await self._kube.create(event)
        if plan.settled:
            return None
        return 1 if plan.status.phase == Phase.RESTARTING else 3

    async def _observe(self, owner: Object) -> Observed:
        namespace, uid = owner["metadata"]["namespace"], owner["metadata"]["uid"]
        selector = f"{names.UID_LABEL}={uid}"
        services = await self._kube.find("Service", namespace, labelSelector=selector)
        # Jobs before pods: whatever made a Job fail is then among the pods, unless it has been removed.
        labelled = await self._kube.find("Job", namespace, labelSelector=selector)
        jobs = [job for job in labelled if uid in (ref["uid"] for ref in job["metadata"].get("ownerReferences", ()))]
        pods = await self._kube.find("Pod", namespace, labelSelector=selector)
        pods = [pod for pod in pods if names.INDEX_ANNOTATION in pod["metadata"].get("annotations", ())]

        attempt = owner.get("status", {}).get("restarts", 0)
        gang = [pod for pod in pods if names.is_of_attempt(pod, attempt)]
        short = [job for job in jobs if names.is_of_attempt(job, attempt) and len(gang) < job["spec"]["completions"]]
        unstarted = [pod for pod in gang if pod["spec"].get("nodeName") and not has_started(pod)]
        warnings = []
        for child in (*short, *unstarted[:1]):
            about = f"involvedObject.uid={child['metadata']['uid']},type=Warning"
            warnings += await self._kube.find("Event", namespace, fieldSelector=about)
        serving = {index_of(pod): pod for pod in gang if state_of(pod, "sidecar", "running")}
        reports = dict(zip(serving, await asyncio.gather(*map(self._report, serving.values())), strict=True))
        if report := reports.get(0):  # It speaks for all, but cannot know that another pod's uploads fail.
            troubles = (other.storage_trouble for other in reports.values() if other)
            report.storage_trouble = next(filter(None, troubles), None)
        return Observed(owner, datetime.now(UTC), bool(services), jobs, pods, report, warnings)

    async def _report(self, pod: Object) -> Report | None:
        """A pod that does not answer costs the live figures only: its outcome comes as a termination message."""
        with suppress(aiohttp.ClientError, TimeoutError, ValidationError, KeyError):
            url = URL.build(scheme="http", host=pod["status"]["podIP"], port=STATUS_PORT, path="/status")
            async with self._session.get(url, allow_redirects=False, timeout=aiohttp.ClientTimeout(2)) as reply:
                if (reply.content_length or _MAX_REPORT_BYTES) < _MAX_REPORT_BYTES:
                    return Report.model_validate_json(await reply.read())
        return None
