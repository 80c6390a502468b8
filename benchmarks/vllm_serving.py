"""Compares Foveate with FlashAttention-3 inside vLLM: their logits, then their tokens a second.

Each back end has an engine in a process of its own. Both stay on the GPU and take turns, so a drift
in clocks or temperature affects them alike. The exit status is 1 if the logits disagree.
"""

import argparse
import json
import multiprocessing
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

import _foveate_vllm

ENVIRONMENT = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_SIZES = {
    "vocab_size": 8192,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 8,
    "num_attention_heads": 32,
    "max_position_embeddings": 32768,
}
RANDOM_MODELS = {
    "llama": transformers.LlamaConfig(**_SIZES, num_key_value_heads=8),
    "deepseek": transformers.DeepseekV3Config(
        **_SIZES, num_key_value_heads=32, first_k_dense_replace=8
    ),
}


class Workload(NamedTuple):
    requests: int
    longest_prompt: int  # The shortest has half as many tokens.
    new_tokens: int

    def shrunk(self, factor: int) -> "Workload":
        return Workload(*(max(size // factor, min(size, 2)) for size in self))

    def prompts(self, vocabulary: int) -> list[list[int]]:
        draw, longest = random.Random(0), self.longest_prompt
        lengths = [draw.randint(longest // 2, longest) for _ in range(self.requests)]
        return [draw.choices(range(vocabulary), k=length) for length in lengths]


COMPARED = Workload(4, 12000, 8)  # Long enough to be prefilled in chunks, beside others' decodes.
TIMED = {
    "long prompts": Workload(8, 32000, 1),
    "chat": Workload(128, 2000, 128),
    "one request": Workload(1, 4000, 256),
}

_engine: Any = None  # in each back end's process


def start(model: str, backend: str, options: dict[str, Any]) -> None:
    global _engine
    from vllm import LLM

    _foveate_vllm.register()  # A checkout has no entry point.
    _engine = LLM(model, attention_config={"backend": backend, "flash_attn_version": 3}, **options)


def generate(work: Workload, **sampling: Any) -> tuple[list[Any], float]:
    """The results, and how many tokens a second were read and written."""
    from vllm import SamplingParams

    prompts = work.prompts(_engine.model_config.get_vocab_size())
    greedy = SamplingParams(
        temperature=0, max_tokens=work.new_tokens, ignore_eos=True, detokenize=False, **sampling
    )
    began = time.perf_counter()
    results = _engine.generate([{"prompt_token_ids": x} for x in prompts], greedy, use_tqdm=False)
    seconds = time.perf_counter() - began
    return results, sum(len(x) + work.new_tokens for x in prompts) / seconds


def speed(work: Workload) -> float:
    return generate(work)[1]


def logits(work: Workload) -> list[list[float]]:
    """Only one token may be chosen, so that the engines' texts can't part at a near tie."""
    results, _ = generate(work, logprobs=-1, allowed_token_ids=[100])
    steps = [step for result in results for step in result.outputs[0].logprobs]
    return [[step[token].logprob for token in range(len(step))] for step in steps]


def largest_difference(ours: Tensor, theirs: Tensor) -> float:
    """Of a position's logits, relative and in the L2 norm."""
    return float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max())


def save_random_model(name: str, folder: str) -> str:
    """vLLM's own dummy weights are so small that attention wouldn't show in the logits."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = RANDOM_MODELS[name]
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def compare(model: str, arguments: argparse.Namespace) -> dict[str, Any]:
    latent = hasattr(transformers.AutoConfig.from_pretrained(model), "kv_lora_rank")
    suffix = "_MLA" if latent else ""
    names = {"foveate": "FOVEATE" + suffix, "peer": arguments.peer or "FLASH_ATTN" + suffix}
    options = {
        "dtype": "bfloat16",
        "skip_tokenizer_init": True,
        "max_model_len": 32768,
        "max_num_seqs": 64,
        "max_num_batched_tokens": 8192,
        "enable_prefix_caching": False,  # Each round repeats the prompts.
        "gpu_memory_utilization": 0.4,
        "kv_cache_memory_bytes": 12 << 30,  # so that neither measures memory while the other starts
        "logprobs_mode": "raw_logits",
        "max_logprobs": -1,
        **arguments.engine,
    }
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as ours, ProcessPoolExecutor(1, spawn) as theirs:
        engines = {"foveate": ours, "peer": theirs}
        for started in [
            x.submit(start, model, names[side], options) for side, x in engines.items()
        ]:
            started.result()

        work = COMPARED.shrunk(arguments.shrink)
        both = (torch.tensor(x.submit(logits, work).result()) for x in engines.values())
        report = {"back ends": names, "options": options, "logits": largest_difference(*both)}

        report["tokens a second"] = {}
        for name, work in TIMED.items():
            runs: dict[str, list[float]] = {side: [] for side in engines}
            for turn in range(1 + arguments.rounds):
                for side in sorted(engines, reverse=turn % 2 == 1):
                    runs[side].append(
                        engines[side].submit(speed, work.shrunk(arguments.shrink)).result()
                    )
            # The first turn only warms up.
            report["tokens a second"][name] = {side: x[1:] for side, x in runs.items()}
    return report


def show(report: dict[str, Any]) -> None:
    names = report["back ends"]
    print(f"\n{report['device']}, vLLM {report['vllm']}, {report['model']}")
    print(f"Logits differ by at most {report['logits']:.2e} of their norm.")
    print(f"{'Tokens a second':16}{names['foveate']:>16}{names['peer']:>16}{'Ratio':>8}")
    for name, runs in report["tokens a second"].items():
        ours, theirs = (statistics.median(runs[side]) for side in ("foveate", "peer"))
        print(f"{name:16}{ours:16,.0f}{theirs:16,.0f}{ours / theirs:8.3f}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="llama", help="llama or deepseek: 8 random layers; or any real model")
    add("--peer", help="the other back end; by default FLASH_ATTN or FLASH_ATTN_MLA")
    add("--rounds", type=int, default=5, help="timed runs of each workload and back end")
    add("--shrink", type=int, default=1, help="divides the workloads' sizes")
    add("--tolerance", type=float, default=0.05, help="for the logits, relative to their norm")
    add("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments of vllm.LLM")
    add("--json", type=Path, help="writes every run's figure here")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.shrink) < 1:
        parser.error("--rounds and --shrink must be at least 1")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ.update(ENVIRONMENT)
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        report = compare(
            save_random_model(model, folder) if model in RANDOM_MODELS else model, arguments
        )
    report |= {
        "model": arguments.model,
        "shrink": arguments.shrink,
        "vllm": _foveate_vllm.installed_release(),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
    }
    show(report)
    if arguments.json:
        arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    if not report["logits"] <= arguments.tolerance:  # also if it is NaN
        sys.exit(f"The logits differ by more than {arguments.tolerance}.")


if __name__ == "__main__":
    main()
