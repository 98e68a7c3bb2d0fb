"""The operator under many jobs, against creating the same objects directly. It needs the throwaway cluster.

Usage: python -m benchmarks.scale
"""

import asyncio
import base64
import json
import re
import ssl
import statistics
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from typing import Any

import aiohttp

from benchmarks.local import manifest
from devcluster.installation import NAMESPACE, Client
from devcluster.target import tunelet_on_a_cluster
from tunelet_api.defaults import QUEUE_LABEL
from tunelet_api.spec import FineTuneJob
from tunelet_operator.config import Config
from tunelet_operator.policy.decide import decide
from tunelet_operator.policy.observed import Observed
from tunelet_operator.resources import children
from tunelet_operator.runtime.client import RESOURCES

Object = dict[str, Any]

SIZES = (100, 1000)
LATENCY_SAMPLES = 31
CONNECTIONS = 16
IDLE_SECONDS = 130  # The operator lists everything once in this time.
SPEC = {"model": {"uri": "s3://b/model"}, "data": {"train": ["s3://b/train.jsonl"]}, "output": {"uri": "s3://b/out"}}
WATCH = {"watch": "true", "resourceVersion": "0"}
KINDS = ("FineTuneJob", "Service", "NetworkPolicy", "Job")


class Api:
    """A direct client of the API server, without kubectl's start-up time."""

    def __init__(self, client: Client) -> None:
        settings = json.loads(client.kubectl("config", "view", "--raw", "--flatten", "--minify", "--output=json"))
        cluster = settings["clusters"][0]["cluster"]
        token = settings["users"][0]["user"]["token"]
        trust = ssl.create_default_context(cadata=base64.b64decode(cluster["certificate-authority-data"]).decode())
        self.session = aiohttp.ClientSession(
            cluster["server"],
            headers={"Authorization": f"Bearer {token}"},
            connector=aiohttp.TCPConnector(ssl=trust),
            timeout=aiohttp.ClientTimeout(None),
            raise_for_status=True,
            read_bufsize=2**20,
        )

    def path(self, kind: str, namespace: str) -> str:
        group, version, plural = RESOURCES[kind]
        prefix = f"apis/{group}" if group else "api"
        return f"/{prefix}/{version}/namespaces/{namespace}/{plural}"

    async def create(self, new: Object, namespace: str) -> Object:
        async with self.session.post(self.path(new["kind"], namespace), json=new) as reply:
            created: Object = await reply.json()
        return created

    async def apply(self, namespace: str, number: int) -> Object:
        """Creates a queued FineTuneJob. It gets no pods, as there is no Kueue to admit it."""
        job = manifest(f"job-{number}", SPEC)
        job["metadata"]["labels"] = {QUEUE_LABEL: "none"}
        return await self.create(job, namespace)

    async def items(self, kind: str, namespace: str) -> list[Object]:
        async with self.session.get(self.path(kind, namespace)) as reply:
            return list((await reply.json())["items"])

    async def writes(self) -> int:
        """Returns the number of write requests so far, by the API server's metrics."""
        resources = "|".join(RESOURCES[kind][2] for kind in (*KINDS, "Event"))
        async with self.session.get("/metrics") as reply:
            verbs = "POST|PUT|PATCH|APPLY|DELETE"
            pattern = rf'^apiserver_request_total{{.*resource="(?:{resources})".*verb="(?:{verbs})".* (\d+)$'
            return sum(map(int, re.findall(pattern, await reply.text(), re.MULTILINE)))

    async def settle(self, namespace: str) -> None:
        """Waits until Kubernetes' controllers have processed the new objects, which they do at 20 per second."""
        while not all(job["status"] for job in await self.items("Job", namespace)):
            await asyncio.sleep(5)
        previous = -1
        writes = await self.writes()
        while writes != previous:
            await asyncio.sleep(5)
            previous = writes
            writes = await self.writes()


async def _each(count: int, work: Callable[[int], Awaitable[object]]) -> None:
    numbers = iter(range(count))

    async def connection() -> None:
        for number in numbers:
            await work(number)

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))


async def _directly(api: Api, namespace: str, count: int, config: Config) -> tuple[float, float]:
    """Returns the seconds to create the objects, without and with each job's status. Both are built beforehand."""
    owner = await api.apply(namespace, -1)
    parts = [
        *children.shared_children(owner, config),
        children.batch_job(owner, FineTuneJob.model_validate(owner), 0, config),
    ]
    texts = [json.dumps(part) for part in parts]
    template_names = (owner["metadata"]["uid"], parts[0]["metadata"]["name"], "job--1")
    status = decide(Observed(owner, datetime.now(UTC)), config).status.plain()
    jobs: dict[int, Object] = {}

    async def create_job(number: int) -> None:
        jobs[number] = await api.apply(namespace, number)
        names = (jobs[number]["metadata"]["uid"], f"child-{number}", f"job-{number}")
        for text in texts:
            for old, new in zip(template_names, names, strict=True):
                text = text.replace(old, new)
            await api.create(json.loads(text), namespace)

    async def write_status(number: int) -> None:
        body = {name: jobs[number][name] for name in ("apiVersion", "kind", "metadata")} | {"status": status}
        async with api.session.put(f"{api.path('FineTuneJob', namespace)}/job-{number}/status", json=body) as reply:
            await reply.read()

    started = time.perf_counter()
    await _each(count, create_job)
    created = time.perf_counter()
    await _each(count, write_status)
    return created - started, time.perf_counter() - started


async def _by_the_operator(api: Api, namespace: str, count: int) -> float:
    """Returns the seconds until every job has a status, which the operator writes after creating its children."""
    async with api.session.get(api.path("FineTuneJob", namespace), params=WATCH) as watch:
        started = time.perf_counter()
        done: set[str] = set()
        lines = aiter(watch.content)
        applying = asyncio.create_task(_each(count, lambda number: api.apply(namespace, number)))
        while len(done) < count:
            line = await anext(lines)
            if b'"Queued"' in line:
                done.add(json.loads(line)["object"]["metadata"]["name"])
        seconds = time.perf_counter() - started
        await applying
    assert [len(await api.items(kind, namespace)) for kind in KINDS] == [count] * len(KINDS)
    return seconds


async def _latency(api: Api, namespace: str) -> float:
    seconds = []
    async with api.session.get(api.path("Job", namespace), params=WATCH) as watch:
        lines = aiter(watch.content)
        for number in range(LATENCY_SAMPLES):
            started = time.perf_counter()
            uid = (await api.apply(namespace, number))["metadata"]["uid"]
            while uid.encode() not in await anext(lines):
                pass
            seconds.append(time.perf_counter() - started)
            await asyncio.sleep(0.3)
    return statistics.median(seconds)


async def _measure(client: Client) -> None:
    api = Api(client)
    container = client.get("deployment", "tunelet-test-operator")["spec"]["template"]["spec"]["containers"][0]
    config = Config.model_validate_json(container["env"][0]["value"])
    ours = {}
    async with api.session:
        print("| jobs | the operator | directly | directly, with a status for each |\n|---|---|---|---|")
        for count in SIZES:
            direct = await _directly(api, f"direct-{count}", count, config)
            await api.settle(f"direct-{count}")
            ours[count] = await _by_the_operator(api, f"ours-{count}", count)
            await api.settle(f"ours-{count}")
            peers = " | ".join(f"{seconds:.1f} s (ratio {ours[count] / seconds:.2f})" for seconds in direct)
            print(f"| {count:,} | {ours[count]:.1f} s | {peers} |", flush=True)
        print(f"\n{SIZES[1]:,} take {ours[SIZES[1]] / ours[SIZES[0]]:.1f} times as long as {SIZES[0]}")
        before = await api.writes()
        await asyncio.sleep(IDLE_SECONDS)
        print(f"Writes in {IDLE_SECONDS} idle seconds: {await api.writes() - before}")
        print(f"From apply to the batch Job, beside all those: {await _latency(api, 'ours-1'):.3f} s at the median")
    peak = re.findall(r"VmHWM:\s*(\d+)", client.kubectl("exec", client.leader(), "--", "cat", "/proc/1/status"))
    print(f"The leader's peak resident memory: {int(peak[0]) * 1024 / 1e6:.0f} MB")


def main() -> None:
    served = [f"ours-{count}" for count in (1, *SIZES)]
    namespaces = [*served, *(f"direct-{count}" for count in SIZES)]
    with tunelet_on_a_cluster() as site:
        client = site.client
        for namespace in namespaces:
            client.kubectl("create", "namespace", namespace)
        client.upgrade(f"namespaces={{{','.join((NAMESPACE, *served))}}}")
        try:
            asyncio.run(_measure(client))
        finally:
            client.run("helm", "rollback", "tunelet-test", "--wait")
            client.kubectl("delete", "namespace", *namespaces, "--wait=false")


if __name__ == "__main__":
    main()
