"""Serves GPT-2 by continuous batching, over a paged KV cache.

Requests arrive while others are running, and give their pages back when they finish. Each step
packs chunks of new prompts and the next token of every other request into one batch, for which each
layer makes one attention call. Decoding is greedy. transformers supplies the tokenizer and all of
the model but its attention.
"""

import argparse
import collections
import dataclasses
import itertools
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

import foveate

PROMPTS = (
    "The lighthouse keeper had one rule:",
    "In 1969, the first people to walk on the Moon",
    "Most of the bread sold in the town came from a single bakery, whose owner rose at three every "
    "morning, lit the ovens, and mixed the dough by hand, as her mother and grandmother had done. "
    "One winter, when the river froze and no flour could be brought in,",
    "A compiler is a program that",
    "Dear Professor, I am writing to ask whether",
    "The best way to learn a new language is",
    "When the committee met on Tuesday to discuss the budget for the coming year, its members "
    "disagreed about nearly everything, but",
    "Whales",
)
STEPS_BETWEEN_ARRIVALS = 3


@dataclasses.dataclass(frozen=True)
class Config:
    pages: int = 64  # enough for one request of GPT-2's greatest length
    page_size: int = 16
    requests: int = 4  # that run at once
    tokens: int = 32  # in one step; at least `requests`


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    limit: int  # of new tokens
    arrival: int = 0  # the step
    output: list[int] = dataclasses.field(default_factory=list)
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0  # how many of its tokens have their keys and values in the cache

    @property
    def pending(self) -> list[int]:
        return (self.prompt + self.output)[self.cached :]

    @property
    def slots(self) -> int:
        """The most that it will use. The last new token is never fed back."""
        return len(self.prompt) + self.limit - 1


@dataclasses.dataclass(frozen=True)
class Step:
    prefilled: int  # tokens of prompts
    decoded: int
    finished: list[Request]


class Server:
    def __init__(self, model: Any, config: Config) -> None:
        self.model, self.config = model, config
        self.heads = model.config.n_head
        page = (config.page_size, self.heads, model.config.n_embd // self.heads)
        # Slots that hold no token are never read, so the cache needn't be cleared, now or later.
        self.cache = model.lm_head.weight.new_empty(model.config.n_layer, 2, config.pages, *page)
        self.free_pages = list(range(config.pages))
        self.waiting: collections.deque[Request] = collections.deque()
        self.running: list[Request] = []

    def serve(self, requests: Sequence[Request]) -> Iterator[Step]:
        """Steps until every request has arrived and finished. Checks them all first."""
        room = min(self.model.config.n_positions, self.config.pages * self.config.page_size)
        for number, request in enumerate(requests, 1):
            if not request.prompt:
                raise ValueError(f"prompt {number} is empty")
            if request.slots > room:
                raise ValueError(
                    f"prompt {number} has {len(request.prompt)} tokens, and {request.limit} more "
                    f"would pass the limit of {room + 1}"
                )
        return self._steps(requests)

    def _steps(self, requests: Sequence[Request]) -> Iterator[Step]:
        future = collections.deque(sorted(requests, key=lambda request: request.arrival))
        for now in itertools.count():
            while future and future[0].arrival <= now:
                self.waiting.append(future.popleft())
            self._admit()
            if self.running:
                yield self._step()
            elif not future:
                return

    def _admit(self) -> None:
        """A request gets all its pages as it starts, so it can never be stuck halfway."""
        while self.waiting and len(self.running) < self.config.requests:
            count = math.ceil(self.waiting[0].slots / self.config.page_size)
            if count > len(self.free_pages):
                return
            request = self.waiting.popleft()
            request.pages = [self.free_pages.pop() for _ in range(count)]
            self.running.append(request)

    def _step(self) -> Step:
        chunks = self._choose_chunks()
        decoded = sum(bool(request.output) for request in chunks)
        prefilled = sum(map(len, chunks.values())) - decoded
        finished = []
        for (request, chunk), token in zip(chunks.items(), self._predict(chunks), strict=True):
            request.cached += len(chunk)
            if request.pending:  # The prompt goes on, so the prediction is of no use.
                continue
            request.output.append(token)
            if len(request.output) == request.limit or token == self.model.config.eos_token_id:
                self.running.remove(request)
                self.free_pages += request.pages
                finished.append(request)
        return Step(prefilled, decoded, finished)

    def _choose_chunks(self) -> dict[Request, list[int]]:
        """The oldest requests go first. They are the ones decoding, so no prompt holds them up."""
        chunks, budget = {}, self.config.tokens
        for request in self.running:
            if chunk := request.pending[:budget]:
                chunks[request] = chunk
                budget -= len(chunk)
        return chunks

    @torch.inference_mode()
    def _predict(self, chunks: dict[Request, list[int]]) -> list[int]:
        """Runs the model on all the chunks at once. Gives the likeliest token after each."""

        def integers(values: Sequence[object]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=self.cache.device)

        tokens = integers([token for chunk in chunks.values() for token in chunk])
        positions = integers([r.cached + i for r in chunks for i in range(len(chunks[r]))])
        offsets = integers([0, *itertools.accumulate(map(len, chunks.values()))])
        lengths = integers([request.cached for request in chunks])
        width = max(len(request.pages) for request in chunks)
        table = integers([r.pages + [-1] * (width - len(r.pages)) for r in chunks])

        body = self.model.transformer
        x = body.wte(tokens) + body.wpe(positions)
        for block, (k_cache, v_cache) in zip(body.h, self.cache, strict=True):
            q, k, v = block.attn.c_attn(block.ln_1(x)).unflatten(1, (3, self.heads, -1)).unbind(1)
            # Writes k and v to their pages, then attends causally to all that each request has.
            attended = foveate.attention_with_cache(
                q,
                k_cache,
                v_cache,
                lengths,
                k=k,
                v=v,
                page_table=table,
                cu_seqlens_q=offsets,
                scale=block.attn.scaling,
            )
            x = x + block.attn.c_proj(attended.flatten(1))
            x = x + block.mlp(block.ln_2(x))
        best: list[int] = self.model.lm_head(body.ln_f(x[offsets[1:] - 1])).argmax(-1).tolist()
        return best


def generate_alone(model: Any, request: Request) -> list[int]:
    """What transformers makes of a request by itself, with its own attention and cache."""
    prompt = torch.tensor([request.prompt], device=model.device)
    tokens = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=request.limit,
        do_sample=False,
        pad_token_id=model.config.eos_token_id,
    )
    output: list[int] = tokens[0, len(request.prompt) :].tolist()
    return output


def load(name: str, device: str) -> tuple[Any, Any]:
    """Gives the model and its tokenizer."""
    kind = transformers.AutoConfig.from_pretrained(name).model_type
    if kind != "gpt2":
        raise ValueError(f"it is a {kind} model; expected gpt2")
    dtype = torch.float32 if device == "cpu" else torch.float16
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model.to(device), transformers.AutoTokenizer.from_pretrained(name)


def report(steps: Iterator[Step], tokenizer: Any) -> None:
    """Prints each request as it finishes, and then the totals."""
    start, done = time.perf_counter(), []
    for step in steps:
        done.append(step)
        for request in step.finished:
            print(f"\nSteps {request.arrival} to {len(done)}, in pages {request.pages}")
            print(f"{tokenizer.decode(request.prompt)}|{tokenizer.decode(request.output)}")
    seconds = time.perf_counter() - start
    made = sum(len(request.output) for step in done for request in step.finished)
    mixed = sum(step.prefilled > 0 and step.decoded > 0 for step in done)
    print(f"\n{made} new tokens in {seconds:.1f} s and {len(done)} steps", end="")
    print(f", of which {mixed} mixed prompts with decoding")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS, help="default: eight of its own")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")
    parser.add_argument("--tokens", type=int, default=32, help="the most to add to each prompt")
    parser.add_argument("--check", action="store_true", help="compare with transformers' own text")
    arguments = parser.parse_args(argv)

    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("--device is cuda, but PyTorch sees no GPU; see `foveate info`")
    if arguments.tokens < 1:
        parser.error(f"--tokens is {arguments.tokens}; expected a positive integer")
    if arguments.check and device != "cpu":
        parser.error("--check needs --device cpu: in fp16, rounding alone can change the text")
    try:
        model, tokenizer = load(arguments.model, device)
    except (OSError, ValueError) as error:
        parser.error(f"cannot load {arguments.model}: {error}")

    requests = [
        Request(tokenizer.encode(prompt), arguments.tokens, STEPS_BETWEEN_ARRIVALS * number)
        for number, prompt in enumerate(arguments.prompts)
    ]
    try:
        steps = Server(model, Config()).serve(requests)
    except ValueError as error:
        parser.error(str(error))
    report(steps, tokenizer)
    if not arguments.check:
        return 0
    same = sum(request.output == generate_alone(model, request) for request in requests)
    print(f"{same} of {len(requests)} texts equal those of transformers")
    return 0 if same == len(requests) else 1


if __name__ == "__main__":
    raise SystemExit(main())
