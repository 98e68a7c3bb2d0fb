"""Azurite, Microsoft's emulator of Azure Blob Storage."""

import base64
import hmac
import http.client
import os
import uuid
from email.utils import formatdate
from urllib.parse import urlsplit

from tests.kit import installs, servers


def new_container(endpoint, _verify=None):
    """Creates a container, which obstore cannot, and returns its name."""
    name = uuid.uuid4().hex
    url = urlsplit(endpoint)
    account = os.environ["AZURE_STORAGE_ACCOUNT_NAME"]
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{header}:{value}" for header, value in headers.items())]
    lines += [f"/{account}{url.path}/{name}", "restype:container"]
    key = base64.b64decode(os.environ["AZURE_STORAGE_ACCOUNT_KEY"])
    signature = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha256")).decode()
    headers["Authorization"] = f"SharedKey {account}:{signature}"
    connection = http.client.HTTPConnection(url.netloc)
    try:
        connection.request("PUT", f"{url.path}/{name}?restype=container", headers=headers)
        response = connection.getresponse()
        assert response.status == 201, response.read()
    finally:
        connection.close()
    return name


def serve(folder):
    """Returns a context that yields the endpoint."""
    (port,) = servers.free_ports(1)
    account = os.environ["AZURE_STORAGE_ACCOUNT_NAME"]
    environment = {"AZURITE_ACCOUNTS": f"{account}:{os.environ['AZURE_STORAGE_ACCOUNT_KEY']}"}
    command = [installs.azurite(), "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", folder]
    command += ["--silent", "--disableTelemetry", "--skipApiVersionCheck"]
    return servers.serving(command, folder, f"http://127.0.0.1:{port}/{account}", environment, probe=new_container)
