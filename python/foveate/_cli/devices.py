"""The --device option that commands share."""

import argparse

import torch

from foveate._cli.errors import UsageError


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is a GPU)")


def choose(name: str | None) -> torch.device:
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if name == "cpu":
        return torch.device("cpu")
    kind, colon, index = name.partition(":")
    if kind != "cuda" or (colon and not index.isdecimal()):
        raise UsageError(f"--device is {name!r}; expected cpu, cuda or cuda:N")
    count = torch.cuda.device_count()
    if int(index or 0) >= count:
        raise UsageError(f"--device is {name!r}, but PyTorch sees {count} GPUs; see `foveate info`")
    return torch.device("cuda", int(index or 0))
