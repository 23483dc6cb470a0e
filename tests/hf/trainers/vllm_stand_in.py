"""Stand-ins for vLLM, which needs a GPU: a server on loopback for TRL's own client, and a colocated engine."""

import contextlib
import json
import threading
import zlib
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file
from trl.generation import vllm_client, vllm_generation

from tests.hf.models import VOCABULARY

LOGPROB = -4.0
SERVER_INFO = {
    "lora_config": {"max_lora_rank": 8, "max_loras": 2},
    "parallel_config": {"data_parallel_size": 1},
    "model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": False},
}


def completion_of(prompt, sample):
    generator = torch.Generator().manual_seed(zlib.crc32(bytes([*prompt, sample])))
    return [*torch.randint(4, VOCABULARY, (2 + sample % 3,), generator=generator).tolist(), 1]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer({"data": [{"id": "policy"}], "vllm_config": SERVER_INFO})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        choices = []
        if self.path == "/v1/completions":
            self.server.requests.append((request["model"], request["prompt"], request["n"]))
            choices = [self.choice(prompt, sample) for prompt in request["prompt"] for sample in range(request["n"])]
        elif self.path == "/v1/load_lora_adapter":
            adapter = load_file(Path(request["lora_path"], "adapter_model.safetensors"))
            self.server.weights.append(sum(float(weight.norm()) for weight in adapter.values()))
        elif self.path == "/update_weights":
            self.server.weights.append(request["norm"])
        self.answer({"choices": choices})

    @staticmethod
    def choice(prompt, sample):
        ids = completion_of(prompt, sample)
        tokens = [f"token_id:{token}" for token in ids]
        logprobs = {"tokens": tokens, "token_logprobs": [LOGPROB] * len(ids), "top_logprobs": [None] * len(ids)}
        return {"prompt_token_ids": prompt, "token_ids": ids, "logprobs": logprobs}

    def answer(self, content):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving():
    """Its `requests` and `weights` are what it was sent."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.weights, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def send_weights(client, metadata, weights):
    """In place of the broadcast over NCCL."""
    norm = sum(float(weight.norm()) for _, weight in weights)
    client.session.post(f"{client.base_url}/update_weights", json={"norm": norm})


class Engine:
    """Like vLLM's, it seeds the process's generators when it starts. If it `draws`, it samples from them."""

    draws = False

    def __init__(self, seed, **_):
        transformers.set_seed(seed)
        self.prompts = []
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **_: list(weights_iterator))
        runner.model = SimpleNamespace(load_weights=list)  # for TRL 1.20
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=lambda: None)

    def reset_prefix_cache(self):
        pass

    def generate(self, prompts, **_):
        results, samples = [], Counter()
        for prompt in (tuple(row["prompt_token_ids"]) for row in prompts):
            ids = torch.randint(4, VOCABULARY, (5,)).tolist() if self.draws else completion_of(prompt, samples[prompt])
            samples[prompt] += 1
            logprobs = [{token: SimpleNamespace(rank=1, logprob=LOGPROB)} for token in ids]
            self.prompts.append(prompt)
            output = SimpleNamespace(token_ids=ids, logprobs=logprobs)
            results.append(SimpleNamespace(prompt_token_ids=list(prompt), outputs=[output]))
        return results


@contextlib.contextmanager
def installed(draws=False):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        for module in (vllm_client, vllm_generation):
            patch.setattr(module, "is_vllm_available", lambda min_version=None: min_version is None)
        patch.setattr(vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None)
        patch.setattr(vllm_client.VLLMClient, "update_named_params", send_weights)
        patch.setattr(vllm_generation, "LLM", Engine, raising=False)
        patch.setattr(vllm_generation, "SamplingParams", dict, raising=False)
        patch.setattr(Engine, "draws", draws)
        yield
