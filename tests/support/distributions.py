"""Distribution files, and the steps that every environment goes through."""

import json
from contextlib import closing
from http.client import HTTPConnection

import yaml

from support.cli import FRANCE, llama
from support.upstream import MODEL


def write_file(folder, environment="current", server=None, **provider):
    path = folder / "demo.yaml"
    data = {"name": "demo", "environment": environment, "provider": provider, "server": {"port": 0, **(server or {})}}
    path.write_text(yaml.safe_dump(json.loads(json.dumps(data, default=str))))
    return path


def remote_file(folder, upstream, environment="current", **server):
    """Such a distribution starts quickly, since it needs no torch."""
    return write_file(folder, environment, server, type="remote", model=MODEL, base_url=upstream.url)


def running():
    [report] = llama("ps", "--json").json()
    return report


def chat(url, key=None):
    """The status, and the answer if there is one."""
    body = {"messages": [{"role": "user", "content": FRANCE}], "temperature": 0, "max_tokens": 12}
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=120)) as connection:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Authorization": f"Bearer {key}"})
        response = connection.getresponse()
        reply = json.loads(response.read())
    return response.status, reply["choices"][0]["message"]["content"] if response.status == 200 else None
