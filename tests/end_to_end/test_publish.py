"""`tunelet run` pushes to a real registry and to a mock of the Hub, and never trains twice for it."""

import os
import re

import pytest

from tests.kit.forked import run_job
from tests.kit.http_proxy import HttpProxy
from tests.kit.hub import MockHub
from tests.kit.local import write_job
from tests.kit.registry import WRITER, docker_config, files_in, serve

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("plain_matmuls")]


def test_a_job_is_refused_early_or_pushed_in_the_end_and_trains_once(tiny_model, tiny_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    with (
        serve(tmp_path_factory.mktemp("registry")) as registry,
        HttpProxy(f"http://{registry.host}") as proxy,
        MockHub() as hub,
    ):
        host = proxy.endpoint.removeprefix("http://")
        image = {"uri": f"oci://{host}/team/model:v1", "plainHttp": True}

        def run(password, code=0, **output):
            (folder / "config.json").write_text(docker_config(host, WRITER, password))
            training = {"maxSteps": 2, "globalBatchSize": 4}
            job = write_job(folder, tiny_model, tiny_data, training=training, output={"uri": "out"} | output)
            environment = os.environ | hub.environment | {"DOCKER_CONFIG": str(folder)}
            log = run_job(job, code, environment=environment, before=hub.aim_client).log
            assert password not in log
            assert hub.token not in log
            return log

        log = run("hunter2", 1, publish=[image])
        assert log.splitlines()[-1].startswith("error: PublishDenied: ")
        assert "gradNorm" not in log

        proxy.intercept = lambda request: (413, {}, b"") if request.method == "PUT" else None
        log = run(registry.password, 1, publish=[image])
        assert log.splitlines()[-1].startswith("error: PublishRefused: ")
        assert "gradNorm" in log
        final = files_in(folder / "out/final")

        faults = [(503, {}, b"")]
        proxy.intercept = lambda request: faults.pop() if request.method == "PUT" and faults else None
        log = run(registry.password, publish=[image])
        assert "trying again" in log
        assert "gradNorm" not in log
        digest = re.search(f"Published final/ as {image['uri']}@(.+)", log)[1]
        root = registry.unpack(f"{registry.host}/team/model@{digest}", folder / "pulled")
        assert files_in(root / "models") == final
        writes = registry.writes()

        log = run(registry.password, merged=True, publish=[image, {"uri": "hf://me/model", "from": "merged"}])
        assert "gradNorm" not in log
        assert registry.writes() == writes
        assert hub.repos["me/model"].files == files_in(folder / "out/merged") | {".gitattributes": b""}
        assert files_in(folder / "out/final") == final
        assert not any(hub.token.encode() in content for content in files_in(folder / "out").values())
