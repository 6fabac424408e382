"""`fluidic serve`, `chat` and a file of prompts, as processes, on tiny models."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import lm_eval
import peft
import psutil
import pytest
import torch
from lm_eval.models.huggingface import HFLM
from playwright.sync_api import expect, sync_playwright

from chat_models import chat_model, chat_tokenizer, plain_text
from commands import FLUIDIC, held_port, only_error, run
from fluidic_cli._bench._endurance import measure_endurance
from fluidic_cli._prompt_file import read_prompts
from forks import printed_by_fluidic
from serve_command import pieces, served, started

TOKENIZER = chat_tokenizer()


def saved(folder, family="mixtral", **changes):
    """With the tokenizer's end out of the model's reach, so that it never stops by itself."""
    model = chat_model(family, **changes)
    model.lm_head.weight.data[256:] = 0
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


def answer_to(model, turns, tokens):
    ids = TOKENIZER.apply_chat_template(turns, add_generation_prompt=True).input_ids
    return plain_text(model, TOKENIZER, ids, tokens)


def under_load(server, model, event, tokens=150):
    """`event` happens once eight streams have all begun."""
    prompts, begun = [list(range(5 + 9 * each)) for each in range(8)], threading.Barrier(8, action=event)

    def text(prompt):
        stream = pieces(server, prompt, tokens)
        return next(stream) + "".join([begun.wait(60) * "", *stream])

    with ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(text, prompts))
    assert texts == [plain_text(model, TOKENIZER, each, tokens) for each in prompts]


def await_health(server, **wanted):
    deadline = time.monotonic() + 120
    while (health := server.http.get("/health").json()) | wanted != health:
        assert time.monotonic() < deadline, (health, server.process.errors())
        time.sleep(0.1)
    return health


def busy_workers(server):
    return [each["rank"] for each in server.http.get("/status").json()["ranks"][1:] if any(each["rows_per_expert"])]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "<b>tiny"
    return folder, saved(folder)


@pytest.fixture(scope="module")
def server(tiny):
    with served(
        tiny[0], "--ranks", 3, "--replicas", 2, "--shares", "even", "--host", "0.0.0.0", "--max-context", 1024
    ) as found:
        yield found


@pytest.mark.quick
def test_on_another_host_it_makes_a_key_and_it_logs_no_prompt(server):
    assert len(server.key) >= 32 and server.facts["context"] == 1024
    assert httpx2.get(f"{server.url}/v1/models").status_code == 401
    for extra in {}, {"temperature": "PRIVATE"}:
        server.http.post("/v1/completions", json={"prompt": "PRIVATE"} | extra, headers={"Host": "a.example"})
    assert server.anthropic.messages.create(model="a", max_tokens=3, messages=[{"role": "user", "content": "PRIVATE"}])
    assert "PRIVATE" not in server.process.errors() and server.key not in server.process.errors()


def test_lm_eval_scores_as_on_plain_transformers(server, tiny, tmp_path, monkeypatch):
    rows = [{"text": f"Question {n}: " + "word " * n, "answer": n % 3} for n in range(12)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(tmp_path / "rows.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_text": "text"}
    tasks = [
        {
            "task": "choose",
            "output_type": "multiple_choice",
            "doc_to_choice": ["a", "é", "c!"],
            "doc_to_target": "answer",
        },
        {"task": "write", "doc_to_target": "text", "generation_kwargs": {"until": ["e"], "max_gen_toks": 20}},
    ]
    monkeypatch.setenv("OPENAI_API_KEY", server.key)
    how = {"base_url": f"{server.url}/v1/completions", "model": str(tiny[0]), "batch_size": 4, "add_bos_token": True}
    plain = HFLM(tiny[1], tokenizer=TOKENIZER, add_bos_token=True, device="cpu")
    ours, theirs = (
        lm_eval.simple_evaluate(
            **model,
            tasks=[common | each for each in tasks],
            task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
            bootstrap_iters=0,
        )
        for model in ({"model": "local-completions", "model_args": how}, {"model": plain})
    )
    assert ours["results"] == theirs["results"] and "acc,none" in ours["results"]["choose"]
    for task in "choose", "write":
        found, expected = ([each["filtered_resps"] for each in side["samples"][task]] for side in (ours, theirs))
        if task == "choose":
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-3)
        else:
            assert found == expected


def test_the_page_in_a_browser_and_streams_that_outlive_a_worker(server, tiny):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.fail("The page's test needs Chromium. On Debian, run: sudo apt-get install chromium")
    with sync_playwright() as driver:
        page, addresses, errors = driver.chromium.launch(executable_path=chromium).new_page(), [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=60_000)
        page.goto(server.url)
        page.get_by_label("API key").fill(server.key)
        page.get_by_text("Use key").click()
        expect(page.locator("h1")).to_have_text("<b>tiny")
        expect(page.locator("#ranks .alive")).to_have_count(3)
        expect(page.locator("#ranks tr").first).to_contain_text(socket.gethostname())
        expect(page.locator(".cells span")).to_have_count(8)

        markup, bodies = "<img src=x onerror=alert(1)><script>alert(2)</script>", []

        def with_schema(route):
            bodies.append(body := route.request.post_data_json)
            format = {"type": "json_schema", "schema": {"const": markup}}
            kept = {"response_format": format, "chat_template_kwargs": {"enable_thinking": False}}
            route.continue_(post_data=json.dumps(body | kept))

        page.route("**/v1/chat/completions", with_schema)
        for turn in 0, 1:
            page.get_by_label("Message").fill(markup)
            page.keyboard.press("Enter")
            expect(page.locator(".assistant small")).to_have_count(turn + 1)
            expect(page.locator("#send")).to_have_text("Send")
        assert json.loads(page.locator(".assistant > span").last.text_content()) == markup
        assert [each["role"] for each in bodies[1]["messages"]] == ["user", "assistant", "user"]
        assert page.locator("#talk img, #talk script, h1 b").count() == 0
        expect(page.locator(".cells span:not([title$=' 0 rows'])").first).to_be_visible()

        # Rank 0 holds all experts but one, which one of the others computes for it.
        (victim,) = busy_workers(server)
        server.process.send_signal(signal.SIGSTOP)  # or it would start the worker again at once
        under_load(server, tiny[1], server.ranks[victim].kill)
        assert "".join(pieces(server, [1, 2], 50)) == plain_text(tiny[1], TOKENIZER, [1, 2], 50)
        while busy_workers(server) != [1, 2]:  # a status may be half a second old
            time.sleep(0.1)
        expect(page.locator("#ranks .lost")).to_have_count(1)
        assert not errors and all(each.startswith(server.url) for each in addresses)
    assert server.http.get("/health").json() == {"status": "ok", "ranks": 3, "lost_ranks": [victim]}
    assert 'fluidic:ranks_alive{model_name="<b>tiny"} 2.0' in server.http.get("/metrics").text
    server.process.send_signal(signal.SIGCONT)
    await_health(server, lost_ranks=[])
    under_load(server, tiny[1], int, 20)
    assert f"Rank {victim} was ended by signal 9" in server.process.errors()


def test_generate_finds_an_adapter_among_the_files_of_the_model(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
    (model := peft.get_peft_model(saved(tmp_path, "mixtral"), config)).save_pretrained(tmp_path)
    result = json.loads(printed_by_fluidic(2, "generate", tmp_path, "--prompt", "Hi", "--max-new-tokens", 9, "--json"))
    messages = [{"role": "user", "content": "Hi"}]
    with model.disable_adapter():
        assert result["text"] != answer_to(model, messages, 9)
    assert result["text"] == answer_to(model.merge_and_unload(), messages, 9)


def test_gpt_oss_with_an_adapter_on_two_ranks_finishes_its_requests_on_sigterm(tmp_path):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=experts, init_lora_weights=False)
    model = peft.get_peft_model(saved(tmp_path / "model", "gpt_oss"), config)
    model.save_pretrained(tmp_path / "adapter")
    words, merged = (tmp_path / "model", "--adapter", tmp_path / "adapter"), model.merge_and_unload()
    result = json.loads(printed_by_fluidic(2, "generate", *words, "--prompt", "Hi", "--max-new-tokens", 9, "--json"))
    assert result["text"] == answer_to(merged, [{"role": "user", "content": "Hi"}], 9)
    with served(*words, "--ranks", 2, "--transport", "tcp", "--shares", "even") as server:
        assert [len(each["experts"]) for each in server.http.get("/status").json()["ranks"]] == [2, 2]
        # As systemd does.
        everybody = [server.process, *server.ranks]
        under_load(server, merged, lambda: [each.terminate() for each in everybody], 60)
        assert server.process.wait(60) == 0, server.process.errors()
        assert not any(map(psutil.Process.is_running, server.ranks))


def test_ranks_started_one_by_one_say_why_requests_wait_until_a_worker_is_back(tmp_path):
    model = saved(folder := tmp_path / "model")
    half = sum(each.nbytes for name, each in model.named_parameters() if ".experts." in name) // 2
    with held_port() as port:
        job = "--ranks", 2, "--master", f"127.0.0.1:{port}", "--expert-memory", f"{half / 1000}kB"
        worker = "serve", tmp_path / "none", "--rank", 1, *job
        with (
            started(*worker) as first,
            served(folder, "--rank", 0, *job, key="k", env=os.environ | {"FLUIDIC_API_KEY": "k"}) as server,
            ThreadPoolExecutor(1) as pool,
        ):
            assert httpx2.get(f"{server.url}/status").status_code == 401 and "".join(pieces(server, "abc", 5))
            first.kill()
            assert "Start that rank again" in await_health(server, status="waiting", lost_ranks=[1])["reason"]
            assert server.http.get("/health").status_code == 503
            text = pool.submit(lambda: "".join(pieces(server, list(range(60)), 9)))
            with started(*worker) as second:
                assert text.result() == plain_text(model, TOKENIZER, list(range(60)), 9)
                server.process.terminate()
                assert (server.process.wait(60), second.wait(60)) == (0, 0), second.errors()


def test_two_fronts_have_one_key_and_outlive_each_other(tiny):
    with served(tiny[0], "--ranks", 2, "--fronts", 2, "--host", "0.0.0.0") as server:
        other = json.loads(server.process.stdout.readline())
        assert other["api_key"] == server.key and other["url"] != server.facts["url"]
        under_load(server, tiny[1], server.ranks[other["rank"]].kill, 40)
        again = json.loads(server.process.stdout.readline())
        assert (again["rank"], again["api_key"]) == (other["rank"], server.key)
        server.ranks[server.facts["rank"]].terminate()
        assert json.loads(server.process.stdout.readline())["rank"] == server.facts["rank"]
        server.http.base_url = again["url"].replace("0.0.0.0", "127.0.0.1")
        under_load(server, tiny[1], int, 20)
        server.process.terminate()
        assert server.process.wait(60) == 0, server.process.errors()


def test_each_rank_that_is_started_by_hand_says_why_the_job_cannot_start(tiny):
    with held_port() as port:
        job = "serve", tiny[0], "--port", 0, "--ranks", 2, "--master", f"127.0.0.1:{port}"
        with (
            started(*job, "--rank", 0, "--dtype", "bfloat16") as first,
            started(*job, "--rank", 1, "--dtype", "float32") as second,
        ):
            for each in first, second:
                assert each.wait(100) == 1 and "The ranks differ in dtype" in each.errors()


def test_a_front_that_fails_after_loading_ends_the_job(tiny):
    too_long = "--max-context", 10**5, "--cache-tokens", 64
    done = run(FLUIDIC, "serve", tiny[0], "--port", 0, "--ranks", 2, "--fronts", 2, *too_long, status=1)
    assert "Pass a" in only_error(done) and "starts again" not in done.stderr


def test_64_clients_with_bad_and_dropped_requests_get_no_500_and_leave_the_cache_free():
    """`fluidic bench --only serve` makes 20,000, and has the bar for memory."""
    assert [each.name.partition(" requests")[0] for each in measure_endurance(400)] == ["400", "the server after 400"]


def test_a_port_in_use_and_bad_flags_are_refused_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = run(FLUIDIC, "serve", "no/model", "--port", taken.getsockname()[1], status=1)
    assert "Pass another --port" in only_error(done) and "Loading" not in done.stderr
    for *flags, words in (
        ("--rank", 1, "Pass all three"),
        ("--master", "192.0.2.1:1", "Pass --rank"),
        ("--allow-origin", "*", "one origin"),
        ("--api-key", " ", "cannot be empty"),
        ("--expert-memory", "48", "with a unit"),
        ("--ranks", "auto", "--rank", 0, "--master", "localhost:1", "Pass all three"),
    ):
        assert words in run(FLUIDIC, "serve", "a", *flags, status=2).stderr


def test_chat_keeps_its_cache_and_ctrl_c_stops_only_the_answer(tmp_path):
    model, system = saved(tmp_path, max_position_embeddings=10**6), {"role": "system", "content": "Be brief. " * 9}
    words = "chat", tmp_path, "--ranks", 2, "--system", system["content"], "--max-context", 10**5
    with started(*words, stdin=subprocess.PIPE, start_new_session=True) as process:
        for typed, question in ("Hi\n", "Hi"), ('/clear\n"""two\nlines"""\n', "two\nlines"):
            expected = answer_to(model, [system, {"role": "user", "content": question}], 12).rstrip("\ufffd").strip()
            process.stdin.write(typed), process.stdin.flush()
            seen = ""
            while expected not in seen:
                letter = process.stdout.read(1)
                assert letter and len(seen) < 5000, process.errors()
                seen += letter
            os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=60)
        assert process.returncode == 0, process.errors()

    words = FLUIDIC, "chat", tmp_path, "--system", system["content"], "--max-new-tokens", "5", "--max-context", "200"
    done = subprocess.run(words, input=f"Hi\n{'long ' * 50}\nMore\n", capture_output=True, text=True, check=True)
    assert "with 0 cached" in done.stderr and "with 96 cached" in done.stderr and "type /clear" in done.stderr


def test_generate_takes_a_file_a_system_prompt_and_a_seed(tiny, tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes("\ufeffone\r\n\r\n  twö \r\n".encode())
    words = "generate", tiny[0], "--system", "Be brief", "--max-new-tokens", 9, "--json"
    results = list(map(json.loads, printed_by_fluidic(2, *words, "--prompts", file).splitlines()))
    assert [each["prompt"] for each in results] == ["one", "twö"]
    for each in results:
        turns = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": each["prompt"]}]
        assert each["text"] == answer_to(tiny[1], turns, 9)
    first, again, other = (
        json.loads(printed_by_fluidic(1, *words, "--prompt", "one", "--top-p", 0.9, "--seed", seed))["text"]
        for seed in (1, 1, 2)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("a.jsonl", b'\xef\xbb\xbf{"prompt": "a\\nb", "id": 1}\r\n\n"c"', {1: "a\nb", 3: "c"}),
        ("a.txt", 'a\u2028b\r{"c"'.encode(), {1: "a\u2028b", 2: '{"c"'}),
        ("a.txt", "a".encode("utf-16"), "Save it as UTF-8"),
        ("a.txt", "a".encode("utf-16-le"), "Save it as UTF-8"),
        ("a.txt", b" \n", "no prompt"),
        ("a.csv", b"prompt\na", ".txt or .jsonl"),
        ("a.jsonl", b'"a"\n{"text": "b"}', "Line 2 of .* has no prompt"),
        ("a.jsonl", rb'"\ud800"', "Line 1"),
        ("a.jsonl", b"[" * 10**5, "Line 1"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_a_file_of_prompts(tmp_path, name, data, expected):
    (file := tmp_path / name).write_bytes(data)
    if isinstance(expected, dict):
        assert read_prompts(str(file)) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            read_prompts(str(file))
