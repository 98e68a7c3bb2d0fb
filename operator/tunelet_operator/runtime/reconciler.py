"""One reconcile of one job: observe, decide, apply, write the status once, then emit events."""

import asyncio
import logging
from contextlib import suppress
from datetime import UTC, datetime

import aiohttp

from tunelet_api.report import Report
from tunelet_api.status import Phase
from tunelet_operator.config import Config
from tunelet_operator.policy.decide import Plan, decide, record_rejection
from tunelet_operator.policy.events import events_for
from tunelet_operator.policy.observed import Observed, container_statuses
from tunelet_operator.resources import names, saved_log
from tunelet_operator.resources.names import Object
from tunelet_operator.runtime import metrics
from tunelet_operator.runtime.cache import Key
from tunelet_operator.runtime.client import ApiError, Client
from tunelet_operator.runtime.informer import Informer
from tunelet_operator.runtime.status_poller import poll_status, pollable_pods

log = logging.getLogger("tunelet")

_MAX_CONCURRENT_RECONCILES = 16
_POLL_SECONDS = 3
_SAVE_LOG_SECONDS = 10
_MAX_POLLS_PER_SECOND = 20
_MAX_REJECTION_BACKOFF_SECONDS = 60
# The replies to a create that belong in the job's status. An admission webhook that is down causes a 500.
_REJECTION_CODES = (400, 403, 409, 422, 500)


def _is_irreversible(plan: Plan, owner: Object) -> bool:
    """Returns whether a plan cannot be undone, and so must not rest on the cache alone.

    Each kind has a separate watch, so the cache may show an effect without its cause.
    """
    before = owner.get("status", {})
    fails = plan.status.phase == Phase.FAILED and before.get("phase") != Phase.FAILED
    restarts = plan.status.restarts != before.get("restarts", 0)
    follows_other_pods = plan.status.restarts or plan.status.export
    starts_later_job = follows_other_pods and any(child["kind"] == "Job" for child in plan.create)
    return bool(plan.delete or fails or restarts or starts_later_job)


def _requeue_after(plan: Plan, owner: Object, rejection: int | None) -> float | None:
    """Returns the seconds until the next reconcile that the plan needs, if it needs one."""
    before = owner.get("status", {})
    status = plan.status
    clock = plan.clock
    restarted = status.restarts != before.get("restarts", 0)
    finished = status.holds("Finished") and status.phase != before.get("phase")
    if restarted or finished:  # The next reconcile deletes the ended attempt's Job.
        return 0
    delays = []
    if clock.requeue_at:
        delays.append((clock.requeue_at - clock.now).total_seconds())
    if rejection:  # No watch reports that a quota or an admission policy has changed.
        waited = clock.since(status.active_since or clock.stamp())
        delays.append(min(_POLL_SECONDS + waited / 10, _MAX_REJECTION_BACKOFF_SECONDS))
    return min(delays, default=None)


class Reconciler:
    """Does the I/O around `policy.decide`."""

    def __init__(self, session: aiohttp.ClientSession, client: Client, informer: Informer, config: Config) -> None:
        self._session = session
        self._client = client
        self._informer = informer
        self._cache = informer.cache
        self._config = config
        self._concurrency = asyncio.Semaphore(_MAX_CONCURRENT_RECONCILES)
        self._polled: set[Key] = set()

    async def __call__(self, key: Key) -> float | None:
        """Reconciles a job. Returns the seconds after which to requeue it, or None to wait for a watch event."""
        self._polled.discard(key)
        observed = self._observe(key, None)
        if observed is None:
            return None
        attempt = observed.owner.get("status", {}).get("restarts", 0)
        pods = pollable_pods(pod for pod in observed.pods if names.attempt_of(pod) == attempt)
        if pods:
            self._polled.add(key)
        report = await poll_status(self._session, pods)
        async with self._concurrency:
            with metrics.RECONCILE_SECONDS.time():
                delay = await self._reconcile(key, report, refreshed=False)
        if not pods:
            return delay
        poll_interval = max(_POLL_SECONDS, len(self._polled) / _MAX_POLLS_PER_SECOND)
        return poll_interval if delay is None else min(poll_interval, delay)

    def _observe(self, key: Key, report: Report | None) -> Observed | None:
        """Returns the cache's view of a job, or None if the job is gone or being deleted."""
        cache = self._cache
        owner = cache.owner(key)
        if owner is None or "deletionTimestamp" in owner["metadata"]:
            return None
        jobs = cache.by_key(key, "Job")
        pods = cache.by_key(key, "Pod")
        warnings = []
        for child in (*jobs, *pods):
            warnings += cache.by_key((key[0], child["metadata"]["uid"]), "Event")
        return Observed(
            owner=owner,
            now=datetime.now(UTC),
            shared_kinds={kind for kind in ("Service", "NetworkPolicy") if cache.by_key(key, kind)},
            jobs=jobs,
            pods=pods,
            report=report,
            warnings=warnings,
            deleted_pods=cache.deleted_pods(key),
        )

    async def _reconcile(self, key: Key, report: Report | None, refreshed: bool) -> float | None:
        """Decides from the cache. If a stale cache could do harm, it refreshes the job and decides again."""
        observed = self._observe(key, report)
        if observed is None:
            return None
        owner = observed.owner
        plan = decide(observed, self._config)
        if refreshed or not _is_irreversible(plan, owner):
            for pod in plan.save_logs:
                await self._save_log(owner, pod)
            rejection = await self._apply(plan)
            if refreshed or rejection != 409:  # A conflict may be with a child of ours that is not cached yet.
                await self._update_status(plan, owner)
                return _requeue_after(plan, owner, rejection)
        await self._informer.refresh(key, owner["metadata"]["name"])
        return await self._reconcile(key, report, refreshed=True)

    async def _save_log(self, owner: Object, pod: Object) -> None:
        """Copies a pod's log into a ConfigMap. A failure is only logged, so that the GPUs are still freed."""
        containers = [status["name"] for status in container_statuses(pod) if "waiting" not in status["state"]]
        try:
            async with asyncio.timeout(_SAVE_LOG_SECONDS):
                logs = {name: await self._client.log(pod, name, saved_log.MAX_LINES + 1) for name in containers}
                await self._client.create(saved_log.config_map(owner, pod, logs))
        except (ApiError, aiohttp.ClientError, TimeoutError) as error:
            about = {"namespace": owner["metadata"]["namespace"], "job": owner["metadata"]["name"]}
            log.warning("The log of pod %s is not saved: %r", pod["metadata"]["name"], error, extra={"about": about})

    async def _apply(self, plan: Plan) -> int | None:
        """Deletes and creates the plan's objects. Returns the HTTP status code if a child was rejected."""
        for obj in plan.delete:
            await self._client.delete(obj)
            self._cache.drop(obj)
        for child in plan.create:
            try:
                self._cache.put(await self._client.create(child))
            except ApiError as error:
                if error.code not in _REJECTION_CODES:
                    raise
                record_rejection(plan, child["kind"], error.code, str(error))
                return error.code
        return None

    async def _update_status(self, plan: Plan, owner: Object) -> None:
        """Writes the status if it has changed, then logs and emits its events."""
        before = owner.get("status", {})
        status = plan.status
        if status.plain() == before:
            return
        self._cache.put(await self._client.write_status(owner, status.plain()))
        metrics.count_ended_attempt(before, status)
        about = {"namespace": owner["metadata"]["namespace"], "job": owner["metadata"]["name"]}
        for event in events_for(owner, status, plan.clock.now):
            log.info("%s", event["message"], extra={"about": about | {"reason": event["reason"]}})
            with suppress(ApiError):  # An event only repeats the status.
                await self._client.create(event)
