"""The front and its pool, over private servers that run as threads with scripted models."""

import json
import math
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from llama_wizard.errors import MachineError
from llama_wizard.generation import Chunk, Usage
from llama_wizard.providers.protocol import ProviderInfo
from llama_wizard.server.app import create_app
from llama_wizard.server.config import FOREVER, ServerConfig, read_duration
from llama_wizard.server.connections import HttpServer
from llama_wizard.server.front.app import create_front
from llama_wizard.server.front.host import LoadPlan, Offer
from llama_wizard.server.front.pool import Resident, choose_evictions
from llama_wizard.server.listener import open_port
from llama_wizard.server.reading import LARGEST_BODY
from support.processes import wait_until
from support.serving import Server

CHAT = "/v1/chat/completions"


@contextmanager
def listening(app):
    server = HttpServer(app, 1)
    with open_port("127.0.0.1", 0) as port:
        thread = threading.Thread(target=server.run, args=([port],))
        thread.start()
        try:
            yield Server(None, port.getsockname()[1], None)
        finally:
            server.should_exit = True
            thread.join()


class Model:
    """Both a provider, which answers with its own name, and the process that serves it."""

    key = "private"
    is_this_release = True

    def __init__(self, name, events):
        self.name = name
        self.info = ProviderInfo(f"org/{name}", "scripted", 64, True, "cpu")
        self.held = []  # for each answer to "wait", the call that ends it
        self.cancelled = threading.Event()
        self.failure = None
        self._events = events
        self._running = ExitStack()
        self.port = self._running.enter_context(listening(create_app(self, name, self.key, ServerConfig()))).port
        events.append(f"+{name}")

    def submit(self, request, sink):
        if self.failure:
            raise MachineError(self.failure)
        sink(Chunk(self.name))

        def end():
            sink(Chunk("", finish_reason="stop", usage=Usage(1, 1)))

        self.held.append(end) if request.prompt[-1].content == "wait" else end()
        return self.cancelled.set

    def fault(self):
        return self.failure

    def is_failing(self):
        return bool(self.failure)

    def report(self):
        return {}

    def stop(self):
        self._running.close()
        self._events.append(f"-{self.name}")


class Machine:
    """A host with room for two of its models."""

    def __init__(self):
        self.events = []
        self.models = {}
        self.keep_alive = math.inf

    def offers(self):
        infos = {name: ProviderInfo(f"org/{name}", "", 64, True) for name in ("a", "b", "c", "huge")}
        return [Offer(name, name, info, self.keep_alive, "") for name, info in infos.items()]

    def describe(self, offer):
        return offer.info

    def plan(self, offer, held):
        if offer.id == "huge":
            raise MachineError("It does not fit.")

        def start(on_exit):
            self.models[offer.id] = Model(offer.id, self.events)
            return self.models[offer.id]

        return LoadPlan({"cpu": 4}, {"cpu": 9}, start)


@pytest.fixture
def machine():
    host = Machine()
    yield host
    for model in host.models.values():
        model.stop()


@pytest.fixture
def front(machine):
    with listening(create_front(machine, None, ServerConfig())) as server:
        yield server


def body(model, text="Hi", **options):
    return {"model": model, "messages": [{"role": "user", "content": text}], **options}


def ask(front, model, text="Hi", **options):
    status, reply = front.request(CHAT, body(model, text, **options))
    assert status == 200, reply
    return reply["choices"][0]["message"]["content"]


def loaded(front):
    return {entry["model"]: entry["expires_at"] for entry in front.request("/api/ps")[1]["models"]}


def test_listings_load_nothing_and_every_api_reaches_the_model_that_it_names(front, machine):
    assert [card["id"] for card in front.request("/v1/models")[1]["data"]] == ["a", "b", "c", "huge"]
    assert [tag["model"] for tag in front.request("/api/tags")[1]["models"]] == ["a", "b", "c", "huge"]
    assert front.request("/api/show", {"name": "c"})[1]["parameters"] == "num_ctx 64"
    assert front.request("/v1/models/org/b")[1]["id"] == "b" and machine.events == []

    assert [ask(front, name) for name in ("a", "org/b", "a:latest")] == ["a", "b", "a"]
    assert front.request("/v1/messages", body("b", max_tokens=5))[1]["content"][0]["text"] == "b"
    assert front.client().responses.create(model="a", input="Hi").output_text == "a"
    response, lines = front.fetch("/api/chat", body("b"))
    assert response.getheader("content-type").startswith("application/x-ndjson")
    assert "".join(json.loads(line)["message"]["content"] for line in lines.splitlines()) == "b"
    assert machine.events == ["+a", "+b"]


def test_a_refusal_has_its_apis_shape_and_unloads_nothing(front, machine):
    ask(front, "a")
    status, reply = front.request("/v1/messages", body("hug"))
    assert (status, reply["error"]["type"]) == (404, "not_found_error") and "mean huge?" in reply["error"]["message"]
    assert front.request("/api/chat", body("huge")) == (503, {"error": "huge did not load. It does not fit."})
    for bad in (body(None), body(["a"]), body("a", keep_alive="soon"), b"[]", b"{", b"\xff", body("a", top_p=7)):
        assert front.request(CHAT, bad)[0] == 400
    assert machine.events == ["+a"]


def test_the_guard_comes_before_any_loading(machine):
    with listening(create_front(machine, "secret", ServerConfig())) as front:
        key = {"Authorization": "Bearer secret"}
        assert front.request(CHAT, body("a"))[0] == front.request("/v1/processes")[0] == 401
        assert front.request(CHAT, body("a"), Origin="https://page.example", **key)[0] == 403
        assert machine.events == [] and front.request(CHAT, body("a"), **key)[0] == 200


def test_the_model_used_longest_ago_makes_room(front, machine):
    assert [ask(front, name) for name in "abacb"] == list("abacb")
    assert machine.events == ["+a", "+b", "-b", "+c", "-a", "+b"]


def test_a_busy_model_never_goes_and_the_first_to_fall_idle_does(front, machine):
    with ThreadPoolExecutor() as pool:
        answers = {}
        for name in "ab":
            answers[name] = pool.submit(ask, front, name, "wait")
            wait_until(lambda name=name: name in machine.models and machine.models[name].held)
        newcomer = pool.submit(ask, front, "c")
        wait_until(lambda: len(front.request("/v1/processes")[1]) == 3)
        assert machine.events == ["+a", "+b"]
        machine.models["b"].held[0]()
        assert (answers["b"].result(), newcomer.result()) == ("b", "c")
        assert ask(front, "a") == "a" and machine.events == ["+a", "+b", "-b", "+c"]
        machine.models["a"].held[0]()
        assert answers["a"].result() == "a"


def test_an_idle_model_goes_and_a_request_may_say_when(front, machine):
    machine.keep_alive = 0.05
    ask(front, "a", keep_alive=-1)
    ask(front, "b")
    wait_until(lambda: "-b" in machine.events)
    assert loaded(front)["a"].startswith("2999")
    assert front.request("/api/generate", {"model": "b", "keep_alive": "1h"})[1]["done_reason"] == "load"
    assert front.request("/api/chat", {"model": "a", "keep_alive": 0})[1]["done_reason"] == "unload"
    assert list(loaded(front)) == ["b"] and not loaded(front)["b"].startswith("2999")


def test_a_client_that_leaves_stops_its_answer_and_frees_its_model(front, machine):
    connection = front.send(CHAT, body("a", "wait", stream=True, keep_alive=0))
    with closing(connection), connection.getresponse() as response:
        assert any(b'"content":"a"' in line for line in response)  # it arrives before the answer ends
    wait_until(lambda: "-a" in machine.events)
    assert machine.models["a"].cancelled.is_set()


def test_a_model_that_fails_or_has_died_unnoticed_loads_again(front, machine):
    ask(front, "a")
    machine.models["a"].failure = "The device was lost."
    assert front.request(CHAT, body("a"))[0] == 503
    wait_until(lambda: "-a" in machine.events)
    assert ask(front, "a") == "a"
    machine.models["a"].stop()
    assert ask(front, "a") == "a" and machine.events.count("+a") == 3


def test_evictions_make_room_and_none_is_needless():
    rng = random.Random(0)

    def sizes():
        return {device: rng.randint(0, 10) for device in rng.sample(["cpu", "cuda:0"], rng.randint(0, 2))}

    for _ in range(500):
        check_evictions(sizes(), [Resident(None, 1, sizes(), requests=rng.randint(0, 1)) for _ in range(4)])


def check_evictions(needs, residents):
    def fits(staying):
        return all(size + sum(each.needs.get(device, 0) for each in staying) <= 10 for device, size in needs.items())

    leaving = choose_evictions(LoadPlan(needs, {"cpu": 10, "cuda:0": 10}, None), residents)
    staying = [each for each in residents if each not in leaving]
    assert fits(staying) and not any(fits([*staying, each]) for each in leaving)
    if fits([each for each in residents if each.requests]):
        assert not any(each.requests for each in leaving)


def test_times_are_read_as_ollamas_clients_write_them():
    times = {0: 0, "90": 90, 1.5: 1.5, "5m": 300, "1h30m": 5400, "250ms": 0.25, "0s": 0}
    times |= dict.fromkeys((-1, "-1m", "Forever", 10**18), FOREVER)
    assert {written: read_duration(written) for written in times} == times
    for bad in ("", "5 days", "nan", "m", True, [5]):
        with pytest.raises(ValueError, match="is not a time"):
            read_duration(bad)


def test_an_alias_is_looked_up_only_while_its_model_is_not_loaded(front, machine, monkeypatch):
    scans = []
    monkeypatch.setattr(machine, "offers", lambda: scans.append(1) or Machine.offers(machine))
    assert [ask(front, "org/a") for _ in range(3)] == ["a"] * 3 and len(scans) == 1
    front.request("/api/generate", {"model": "org/a", "keep_alive": 0})
    assert ask(front, "org/a") == "a" and len(scans) == 2


def test_removing_keep_alive_does_not_swell_a_body(front):
    asked = body("a", "я" * (LARGEST_BODY // 5), keep_alive="1m")
    status, reply = front.request(CHAT, json.dumps(asked, ensure_ascii=False).encode())
    assert status == 200, reply
