"""Ceph's S3 gateway, on one monitor and one OSD that keeps its data in memory."""

import os
import subprocess
import uuid
from contextlib import ExitStack, contextmanager

from tests.kit import installs, servers

_CONFIG = """
[global]
fsid = {fsid}
mon host = [v2:127.0.0.1:{monitor_port}]
public addr = 127.0.0.1
cluster addr = 127.0.0.1
ms bind msgr1 = false
auth cluster required = none
auth service required = none
auth client required = none
ms mon client mode = crc
run dir = {folder}
crash dir = {folder}
admin socket =
log file =
mon cluster log file =
plugin dir = {libraries}/ceph
erasure code dir = {libraries}/ceph/erasure-code
osd class dir = {libraries}/rados-classes
mon data = {folder}/mon
mon data avail crit = 0
paxos propose interval = 0.01
paxos min wait = 0.001
osd data = {folder}/osd
osd objectstore = memstore
memstore device bytes = 4294967296
osd crush chooseleaf type = 0
osd pool default size = 1
osd pool default pg num = 1
osd pool default pgp num = 1
rgw data = {folder}
rgw frontends = beast endpoint=127.0.0.1:{port} tcp_nodelay=1
rgw thread pool size = 32
rgw override bucket index max shards = 1
rgw enable gc threads = false
rgw enable lc threads = false
rgw run sync thread = false
"""


@contextmanager
def radosgw(folder):
    """Yields the endpoint."""
    root = installs.ceph()
    (libraries,) = root.glob("usr/lib/*-linux-gnu")
    monitor_port, port = servers.free_ports(2)
    fsid = uuid.uuid4()
    config = _CONFIG.format(fsid=fsid, monitor_port=monitor_port, port=port, folder=folder, libraries=libraries)
    (folder / "ceph.conf").write_text(config)
    (folder / "osd").mkdir()
    search_path = f"{root}/usr/lib:{libraries}:{libraries}/ceph:{root}/lib/{libraries.name}"
    environment = {"LD_LIBRARY_PATH": search_path, "CEPH_CONF": str(folder / "ceph.conf")}

    def run(program, *arguments):
        command = [root / "usr/bin" / program, *arguments]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr + (folder / "daemons.log").read_text()

    with ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(program, *arguments):
            command = [root / "usr/bin" / program, "-f", *arguments]
            daemon = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
            stack.callback(daemon.kill)

        address = f"[v2:127.0.0.1:{monitor_port}]"
        run("monmaptool", "--create", "--fsid", str(fsid), "--addv", "a", address, "monmap")
        run("ceph-mon", "--mkfs", "-i", "a", "--monmap", "monmap")
        start("ceph-mon", "-i", "a", "--public-addrv", address)
        osd = str(uuid.uuid4())
        _register_osd(libraries, environment, osd)
        run("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", osd, "--no-mon-config")
        start("ceph-osd", "-i", "0")
        keys = ["--access-key", os.environ["AWS_ACCESS_KEY_ID"], "--secret", os.environ["AWS_SECRET_ACCESS_KEY"]]
        run("radosgw-admin", "user", "create", "--uid", "test", "--display-name", "test", *keys)
        command = [root / "usr/bin/radosgw", "-f"]
        yield stack.enter_context(servers.serving(command, folder, f"http://127.0.0.1:{port}", dict(environment)))


def _register_osd(libraries, environment, osd):
    """Runs `ceph osd new`. That command is a script for Debian's own Python."""
    root = libraries.parents[2]
    command = ["/usr/bin/python3", root / "usr/bin/ceph", "osd", "new", osd]
    environment = environment | {"PYTHONPATH": str(root / "usr/lib/python3/dist-packages")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
