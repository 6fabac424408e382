"""What a plan counts for packed weights and for the KV cache, against models that are really loaded."""

import http.server
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, DynamicCache

import fluidic_expert_fabric as fef
import fp8_files
import packed_files
from every_family import tiny_models_of
from fluidic_cli import _plan
from fluidic_cli._arguments import parse
from fluidic_expert_fabric._hf import _hub_headers
from fluidic_expert_fabric.tooling import model_sizes
from gguf_files import tiny_draft
from saved import edit_json
from tiny_models import tiny_model


def assert_planned_as_loaded(path, dtype="auto", config_too=True, **keywords):
    model = fef.from_pretrained(path, dtype=dtype, device="cpu", **keywords)
    stats = fef.stats(model)
    fef.close(model)
    for source in [path, *[path / "config.json"] * config_too]:
        sizes = model_sizes(str(source), dtype, **keywords)
        assert (sizes.bank_bytes * sizes.num_experts, sizes.dense_bytes) == (stats.expert_bytes, stats.dense_bytes)
    return sizes


def planned(capsys, *words):
    _plan.run(parse(["plan", *map(str, words), "--tokens", "1", "--bandwidth", "40GB/s"]), SimpleNamespace(rank=0))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("publish", "formats"),
    [(packed_files.gpt_oss, ("mxfp4",)), (packed_files.deepseek_v4, ("mxfp4",)), (packed_files.kimi, ("int4",))],
)
def test_published_layouts(tmp_path, publish, formats):
    publish(tmp_path)
    assert assert_planned_as_loaded(tmp_path / "packed", "bfloat16").expert_formats == formats


@pytest.mark.parametrize(
    ("keywords", "formats"),
    [({}, ("fp8_16x12",)), ({"quantize": False}, ()), ({"quantize": "int4", "quantize_dense": "int8"}, ("int4",))],
)
def test_fp8_as_published_expanded_and_packed_again(tmp_path, keywords, formats):
    fp8_files.publish(tmp_path, [16, 12])
    assert assert_planned_as_loaded(tmp_path / "fp8", **keywords).expert_formats == formats


@pytest.mark.parametrize(
    ("family", "keywords", "method"),
    [
        ("mixtral", {"quantize": "int4"}, "compressed-tensors"),
        ("mixtral", {"quantize": "fp8"}, "fp8"),
        ("gpt_oss", {"quantize": "mxfp4"}, "mxfp4"),
        ("granitemoe", {"quantize": "int8", "quantize_dense": "int4"}, "fluidic"),
        ("llama4_text", {"quantize": "int4", "quantize_dense": "fp8"}, "fluidic"),
    ],
)
def test_quantized_while_loading_and_then_saved(tmp_path, family, keywords, method):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    more = {"llama4_text": {"moe_layers": [0]}, "granitemoe": {"tie_word_embeddings": True}}.get(family, {})
    tiny_model(family, **sizes, **more).save_pretrained(tmp_path / "plain")
    before = assert_planned_as_loaded(tmp_path / "plain", **keywords)
    plain = model_sizes(str(tmp_path / "plain"), "auto")
    assert plain.bank_bytes_as[keywords["quantize"]] == before.bank_bytes
    assert plain.dense_bytes_as.get(keywords.get("quantize_dense"), plain.dense_bytes) == before.dense_bytes
    model = fef.from_pretrained(tmp_path / "plain", device="cpu", **keywords)
    fef.save_pretrained(model, tmp_path / "saved")
    fef.close(model)
    assert json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["quant_method"] == method
    assert assert_planned_as_loaded(tmp_path / "saved") == before


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "deepseek_v3"])
def test_gguf_files_with_a_type_for_each_tensor(tmp_path, family):
    types = {"blk.1.ffn_down": "Q8_0", "ffn_up_exps": "Q5_1", "attn_output": "F16", "": "Q4_0"}
    path = tiny_draft(family, types).write(tmp_path / "model.gguf", split_max_tensors=20)
    sizes = assert_planned_as_loaded(path, config_too=False)
    assert sizes.expert_formats == ("q4_0", "q5_1", "q8_0")
    if family == "gpt_oss":  # whose gate and up take turns, in two formats
        model = fef.from_pretrained(path, device="cpu")
        fef.save_pretrained(model, tmp_path / "saved")
        fef.close(model)
        assert model_sizes(str(tmp_path / "saved/config.json"), "auto") == sizes


def test_of_gguf_files_on_the_hub_only_the_start_is_read(tmp_path, monkeypatch):
    first, sent = tiny_draft("mixtral", "Q8_0").write(tmp_path / "model.gguf", split_max_tensors=20), []

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if not (path := tmp_path / self.path.removeprefix("/v1/")).exists():
                return self.send_error(404)
            sent.append(data := path.read_bytes()[: int(self.headers["Range"].partition("-")[2]) + 1])
            self.send_response(206)
            self.send_header("Content-Range", f"bytes 0-{len(data) - 1}/{path.stat().st_size}")
            self.end_headers()
            self.wfile.write(data)

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(_hub_headers, "hf_hub_url", lambda name, file, revision: f"{address}/{revision}/{file}")
        monkeypatch.setattr(_hub_headers.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(_hub_headers, "_FIRST_BYTES", 10_000)
        monkeypatch.setattr(_hub_headers, "_LATER_BYTES", 2_000)
        try:
            sizes = model_sizes("some/model", "auto", gguf_file=first.name, revision="v1")
            with pytest.raises(fef.CheckpointError, match=r"Cannot read the header of .*other\.gguf .*404"):
                model_sizes("some/model", "auto", gguf_file="other.gguf", revision="v1")
        finally:
            server.shutdown()
    assert sizes == model_sizes(str(first), "auto")
    assert list(map(len, sent)) == [10_000, 2_000]


def test_deepseek_v3_stays_in_fp8_unless_it_trains(tmp_path, capsys):
    AutoConfig.for_model("deepseek_v3", dtype="bfloat16").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    report = json.loads(planned(capsys, tmp_path, "--memory", "64GB", "--context", 100_000, "--json"))
    memory = report["memory"]
    # Each row has a float32 scale for 128 weights, and the cache has only the latent and the rotary key.
    assert memory["per_expert"] == 58 * 3 * 7168 * 2048 * 132 // 128
    assert memory["kv_cache"] == 61 * 100_000 * (512 + 64) * 2
    assert memory["per_rank"] == [memory["dense"] + memory["kv_cache"] + 256 * memory["per_expert"]]
    # Of 64 GB, the system, the process, the dense weights and the cache leave 32.1 GB, for 12 experts.
    assert memory["fewest_hosts"] == 22


@pytest.mark.quick
def test_the_text_names_the_formats_and_training_expands_them(tmp_path, capsys):
    fp8_files.publish(tmp_path, [128, 128])
    shutil.move(tmp_path / "fp8/config.json", config := tmp_path / "config.json")
    text = planned(capsys, config, "--memory", "1GB", "--quantize", "int4", "--context", 10)
    assert "Experts stay packed as int4.\nDense matrices stay packed as fp8." in text
    assert "of KV cache for 10 tokens" in text
    for flags in ["--train"], ["--quantize", "off"]:
        assert "stay packed" not in planned(capsys, config, "--memory", "1GB", *flags)


def bytes_in(value):
    if isinstance(value, dict | list):
        return sum(map(bytes_in, value.values() if isinstance(value, dict) else value))
    return value.nbytes if isinstance(value, torch.Tensor) and value.ndim else 0


@pytest.mark.parametrize(
    ("family", "tokens"), [("mixtral", 9), ("gpt_oss", 9), ("deepseek_v3", 9), ("deepseek_v4", 150), ("lfm2_moe", 300)]
)
def test_the_kv_cache_is_that_of_a_real_model(tmp_path, family, tokens):
    if family in ("deepseek_v4", "lfm2_moe"):
        (model,) = tiny_models_of(family)
    else:
        model = tiny_model(family, **{} if family == "deepseek_v3" else {"num_key_value_heads": 2})
    model.config.save_pretrained(tmp_path)
    with torch.no_grad():
        # The step's pages keep the tokens that have left a window, as this cache does.
        given = DynamicCache() if family == "gpt_oss" else None
        cache = model(torch.ones(1, tokens, dtype=torch.int64), cache=given, use_cache=True).cache
    assert model_sizes(str(tmp_path), "float32", context=tokens).cache_bytes == bytes_in(list(map(vars, cache.layers)))
