"""The real hub client against a loopback server that speaks the hub's download protocol."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.campaigns import rlvram, rlvram_json

COMMIT = "c" * 40
CONFIG = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 10}
WEIGHT_BYTES = 1_000_000


def shard(**shapes):
    header = json.dumps({n: {"dtype": "BF16", "shape": s} for n, s in shapes.items()}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(WEIGHT_BYTES)


FILES = {
    "config.json": json.dumps(CONFIG).encode(),
    "model.safetensors.index.json": json.dumps({"weight_map": {"x": "a.st", "y": "b.st"}}).encode(),
    "a.st": shard(**{"model.embed_tokens.weight": [10, 8], "model.layers.0.up.weight": [32, 8]}),
    "b.st": shard(**{"model.layers.1.up.weight": [32, 8], "lm_head.weight": [10, 8]}),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        name = self.path.rpartition("/")[2]
        known = self.path.startswith("/org/tiny/")
        body = FILES.get(name, b"") if known else b""
        if wanted := self.headers["Range"]:
            body = body[: int(wanted.rpartition("-")[2]) + 1]
        self.send_response(200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(name.encode()).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.server.sent_bytes += self.wfile.write(self.do_HEAD())


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.sent_bytes = 0
        server.env = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_OFFLINE": "0",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_only_headers_are_fetched(hub):
    model = rlvram_json("model", "org/tiny", env=hub.env)
    assert model["parameter_count"] == 2 * 80 + 2 * 256
    assert (model["revision"], model["tie_word_embeddings"]) == (COMMIT, False)
    assert hub.sent_bytes < WEIGHT_BYTES / 100


def test_an_unknown_id_is_bad_input(hub):
    assert "could not be read" in rlvram("model", "org/absent", env=hub.env, exit_code=2).stderr


def test_predict_of_a_measured_model_loads_nothing_slow_and_asks_no_hub(hub):
    env = hub.env | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = rlvram("predict", "--model", "Qwen/Qwen2.5-7B-Instruct", "--gpus", 4, env=env)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"scipy", "torch", "huggingface_hub", "matplotlib", "transformers"}
    assert hub.sent_bytes == 0
