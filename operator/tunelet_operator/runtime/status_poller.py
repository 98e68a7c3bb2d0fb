"""Polls the sidecars' /status endpoint for a job's live progress."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress

import aiohttp
from yarl import URL

from tunelet_api.report import STATUS_PORT, Report
from tunelet_operator.policy.observed import index_of, state_of
from tunelet_operator.resources.names import Object, is_export

_MAX_REPORT_BYTES = 16384


def pollable_pods(pods: Iterable[Object]) -> dict[int, Object]:
    """Returns the pods whose sidecar or export container is running, by index."""
    pollable = {}
    for pod in sorted(pods, key=is_export):  # The export pod takes the place of a pod 0 that was lost.
        if state_of(pod, "export" if is_export(pod) else "sidecar", "running") is not None:
            pollable[index_of(pod)] = pod
    return pollable


async def _fetch_report(session: aiohttp.ClientSession, pod: Object) -> Report | None:
    """Returns a pod's report, or None on any error. Its outcome still arrives, in its termination message."""
    with suppress(aiohttp.ClientError, TimeoutError, ValueError, KeyError):
        url = URL.build(scheme="http", host=pod["status"]["podIP"], port=STATUS_PORT, path="/status")
        timeout = aiohttp.ClientTimeout(2)
        async with session.get(url, allow_redirects=False, auto_decompress=False, timeout=timeout) as reply:
            if reply.content_length and reply.content_length < _MAX_REPORT_BYTES:
                return Report.model_validate_json(await reply.read())
    return None


async def poll_status(session: aiohttp.ClientSession, pods: dict[int, Object]) -> Report | None:
    """Returns pod 0's report, if it answers.

    Pod 0 reports for the whole gang, but cannot know that another pod's uploads fail, so that is added here.
    """
    replies = await asyncio.gather(*(_fetch_report(session, pod) for pod in pods.values()))
    report = dict(zip(pods, replies, strict=True)).get(0)
    if report:
        storage_failures = (reply.storage_trouble for reply in replies if reply)
        report.storage_trouble = next(filter(None, storage_failures), None)
    return report
