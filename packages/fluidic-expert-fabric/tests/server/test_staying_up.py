"""Bad requests, clients that leave, a full server, errors in one sequence, and who may connect."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from chat_models import chat_model, plain_text
from fluidic_expert_fabric.serving import Limits
from jobs import until
from servers import HELLO, TOOLS, WEATHER, serving, streamed_and_not

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
_CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
SOUND = {
    CHAT: {
        "messages": [*HELLO, {"role": "assistant", "tool_calls": [_CALL]}, {"role": "tool", "content": "a"}],
        "tools": TOOLS, "tool_choice": TOOLS[0], "max_tokens": 2, "stop": ["a"], "logit_bias": {"1": 2}, "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}, "top_p": 0.5,
        "chat_template_kwargs": {"opened": False}, "temperature": 1, "top_k": 3, "stop_token_ids": [1], "n": 1,
    },
    TEXT: {"prompt": [[1, 2]], "max_tokens": 2, "echo": True, "logprobs": 1, "min_p": 0.1, "min_tokens": 1},
    "/v1/responses": {
        "input": [{"type": "reasoning", "summary": [{"text": "a"}]}, {"type": "function_call", "name": "a"}],
        "tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom", "name": "b", "format": {}}]}],
        "tool_choice": {"type": "custom", "namespace": "a", "name": "b"}, "max_output_tokens": 2,
        "text": {"format": {}},
    },
    "/v1/messages": {
        "messages": [{"role": "user", "content": [{"type": "tool_result", "content": [{"type": "text", "text": ""}]}]}],
        "system": [{"type": "text", "text": "a"}], "tools": [{"name": "a", "input_schema": WEATHER["parameters"]}],
        "tool_choice": {"type": "any"}, "max_tokens": 2, "thinking": {"type": "enabled"},
    },
}  # fmt: skip
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "text", "a"]), inner),
    max_leaves=3,
)


def spoiled(value, data):
    if not (isinstance(value, dict | list) and value) or data.draw(st.integers(0, 5)) == 0:
        return data.draw(ANYTHING)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    (value := value.copy())[key] = spoiled(value[key], data)
    return value


@contextmanager
def paused(server):
    """The engine stands before its next step."""
    gate, run = threading.Event(), server.engine._run
    server.engine._run = lambda counts: (gate.wait(), run(counts))
    try:
        yield
    finally:
        del server.engine._run
        gate.set()


@contextmanager
def unread(server, path, body):
    """A request whose client reads nothing, and leaves at the end of the block."""
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        text = json.dumps(body)
        client.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode())
        yield


def load(server):
    status = server.http.get("/status").json()
    return status["running"] + status["waiting"], status["cache_share"]


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    found = {}
    for sample in (each for family in families for each in family.samples):
        assert sample.labels["model_name"] == "tiny"
        found[sample.name] = found.get(sample.name, 0) + sample.value
    return found


@pytest.mark.parametrize("path", SOUND)
@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_no_value_in_any_field_is_an_error_of_the_server(server, path, data):
    body = spoiled(SOUND[path], data)
    if isinstance(body, dict):
        body |= {"max_tokens": 2, "max_output_tokens": 2}
    answer = server.http.post(path, content=json.dumps(body))
    assert answer.status_code == 200 or (answer.status_code == 400 and answer.json()["error"]["message"]), answer.text


@pytest.mark.quick
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not JSON"),
        (b'{"messages": "\xff"}', 400, "UTF-8"),
        (rb'{"messages": [{"role": "user", "content": "\ud83e"}]}', 400, "not JSON"),
        (b"[" * 100_000, 400, "200 levels"),
        (b" " * (4 << 20) + b"1", 413, "4194304 bytes"),
        ("chunked", 413, "4194304 bytes"),
        (b'{"tools": [{"function": {"parameters": {"maximum": 1e999}}}]}', 400, "too large"),
        ({"messages": [{}] * 10**5}, 400, "100000 values"),
        ({"messages": [1] * 10**6}, 400, "messages"),
        ({"messages": [{"role": "assistant", "tool_calls": [_CALL] * 4096}]}, 400, "4096 messages and calls"),
        ({"response_format": {"type": "json_object", "schema": dict.fromkeys(range(1001), 1)}}, 400, "1000 properties"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, 400, "ignore_eos"),
        ({"add_generation_prompt": False}, 400, "continue_final_message"),
        ({"truncate_prompt_tokens": 1}, 400, "truncate_prompt_tokens"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, 400, "Use tool_calls"),
        ({"messages": []}, 400, "messages"),
        ({"temperature": -1}, 400, "temperature"),
        ({"n": 10**6}, 400, "n:"),
        ({"logit_bias": {"288": 1}}, 400, "0 to 287"),
        ({"guided_regex": "a"}, 400, "cannot honour guided_regex"),
        ({"modalities": ["audio"]}, 400, "modalities"),
        ({"tool_choice": "required"}, 400, "no such tool"),
        ({"chat_template_kwargs": {"chat_template": "a"}}, 400, "cannot set chat_template"),
        ({"response_format": {"type": "json_schema", "schema": {"uniqueItems": True}}}, 400, "uniqueItems"),
        ({"response_format": {"type": "json_schema", "schema": {"$ref": "file:///none.json"}}}, 400, "schema"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "only text"),
        (
            {"user": "a", "store": True, "new": {}, "stop": None, "best_of": 1, "typical_p": 1, "tools": None},
            200,
            "usage",
        ),
    ],
    ids=lambda each: str(each)[:40],
)
def test_a_refusal_names_its_cause_and_hints_pass(server, body, status, words):
    if isinstance(body, dict):
        body = json.dumps({"messages": HELLO, "max_tokens": 1} | body)
    answer = server.http.post(CHAT, content=iter([b" " * 2**20] * 5) if body == "chunked" else body)
    assert answer.status_code == status and words in answer.text
    assert server.http.get("/health").json()["status"] == "ok"


def test_too_many_scores_are_refused(server):
    body = {"prompt": [1] * 4000, "n": 16, "echo": True, "logprobs": 20}
    assert "1048576 scores" in server.http.post(TEXT, json=body).text


def test_the_unspoiled_requests_are_sound(server):
    assert {server.http.post(path, json=body).status_code for path, body in SOUND.items()} == {200}


@streamed_and_not
def test_a_client_that_leaves_frees_its_cache_at_once(server, stream):
    before = metrics(server)["vllm:request_success_total"]
    with paused(server):
        with unread(server, CHAT, {"messages": HELLO, "ignore_eos": True, "n": 2, "stream": stream}):
            until(lambda: load(server)[1] > 0)
        until(lambda: all(each.is_cancelled for each in server.engine.scheduler.running))
    until(lambda: load(server) == (0, 0))
    assert metrics(server)["vllm:request_success_total"] == before


def test_a_client_that_reads_nothing_holds_up_nobody_and_frees_its_cache(server):
    before = metrics(server)["vllm:request_success_total"]
    body = {"messages": HELLO, "ignore_eos": True, "max_tokens": 300, "n": 16, "top_logprobs": 20, "stream": True}
    with unread(server, CHAT, body):  # about 8 MB
        until(lambda: metrics(server)["vllm:request_success_total"] == before + 16)
        until(lambda: load(server) == (0, 0))
        assert server.http.post(TEXT, json={"prompt": "a"}).status_code == 200


def test_a_full_queue_is_refused_at_once_and_the_others_wait():
    with serving(limits=Limits(batch=1), queue=2) as server, ThreadPoolExecutor(3) as pool:
        with paused(server):
            answers = [pool.submit(server.http.post, TEXT, json={"prompt": "a"}) for _ in range(3)]
            until(lambda: load(server)[0] == 3)
            refused = server.http.post("/v1/messages", json={"messages": HELLO})
            assert (refused.status_code, refused.json()["error"]["type"]) == (429, "rate_limit_error")
        assert [each.result().status_code for each in answers] == [200] * 3
        assert "Split it" in server.http.post(TEXT, json={"prompt": "a", "n": 4}).text


@pytest.mark.parametrize("family", ["mixtral", "olmoe"])
@pytest.mark.parametrize("fault", ["NaN", "exception"])
def test_an_error_in_one_sequence_affects_no_other(family, fault, caplog):
    model, plain, bad = chat_model(family), chat_model(family), 287
    if fault == "NaN":
        model.get_input_embeddings().weight.data[bad] = torch.nan
    with serving(model, limits=Limits(cache=256)) as server, ThreadPoolExecutor(4) as pool:
        step = server.engine.runner._step

        def failing(batch, pages):
            assert fault == "NaN" or bad not in batch.ids, "SECRET"
            return step(batch, pages)

        def ask(prompt):
            return server.http.post(TEXT, json={"prompt": prompt, "temperature": 0, "max_tokens": 4})

        server.engine.runner._step = failing
        prompts = [[1, 2, 3], [bad] * 31, [4] * 40, [bad] * 70]
        with paused(server):
            answers = pool.map(ask, prompts)
            until(lambda: load(server)[0] == 4)
        # The later ones get pages that the failed ones have filled.
        answers, prompts = [*answers, ask([5]), ask([6] * 230)], [*prompts, [5], [6] * 230]
        assert [each.status_code for each in answers] == [200, 500, 200, 500, 200, 200] and load(server) == (0, 0)
        for prompt, answer in zip(prompts, answers, strict=True):
            assert bad in prompt or answer.json()["choices"][0]["text"] == plain_text(
                plain, server.tokenizer, prompt, 4
            )
    assert "has failed" in caplog.text and "AssertionError: SECRET" not in caplog.text


def test_metrics_count_what_was_done():
    with serving() as server:
        for _ in range(2):
            server.http.post(TEXT, json={"prompt": [1] * 40, "max_tokens": 5, "ignore_eos": True})
        found = metrics(server)
    counts = {
        "prompt_tokens_total": 80, "generation_tokens_total": 10, "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32, "request_success_total": 2, "num_requests_running": 0, "num_requests_waiting": 0,
        "kv_cache_usage_perc": 0, "time_to_first_token_seconds_count": 2, "inter_token_latency_seconds_count": 8,
    }  # fmt: skip
    assert {name: found[f"vllm:{name}"] for name in counts} == counts
    assert found["fluidic:ranks_alive"] == 1 and found["fluidic:expert_rows_total"] >= 2 * (40 + 8 + 8)


def test_on_loopback_only_local_names_and_named_origins_are_answered():
    with serving(origins=["https://chat.example"]) as server:

        def status(**headers):
            return server.http.post(TEXT, json={"prompt": "a", "max_tokens": 1}, headers=headers).status_code

        assert [status(Host=each) for each in ("localhost:1", "[::1]:1", "127.0.0.1")] == [200] * 3
        assert [status(Host=each) for each in ("other.example", "localhost.other.example", "[")] == [403] * 3
        assert [status(Origin=each) for each in (server.url, "https://chat.example")] == [200] * 2
        assert [status(Origin=each) for each in ("https://other.example", "null", "http://127.0.0.1:1")] == [403] * 3
        asking = {"Origin": "https://chat.example", "Access-Control-Request-Method": "POST"}
        assert server.http.options(TEXT, headers=asking).headers["access-control-allow-origin"] == asking["Origin"]
        assert server.front.made_key is None


def test_a_key_guards_all_but_the_page_and_health():
    with serving(key="right") as server:
        assert [server.http.get(path).status_code for path in ("/", "/health")] == [200, 200]
        for headers in {}, {"Authorization": "Bearer wrong"}, {"x-api-key": "righ"}, {"Authorization": "right"}:
            for path in "/v1/models", "/status", "/metrics", "/health/../status", "/docs", *SOUND:
                assert server.http.get(path, headers=headers).status_code == 401
        for client in server.openai, server.anthropic:
            assert client.models.list().data
