"""`foveate info`: what Foveate can use on this machine, and how to get what is missing."""

import argparse
import json
from collections.abc import Iterator
from typing import Any

import torch
from rich.table import Table

from foveate import _native
from foveate._cli.common import plain_console

SUMMARY = "show the devices, back ends, compiler and kernel cache, and how to fix what is missing"

Report = dict[str, Any]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")


def run(arguments: argparse.Namespace) -> int:
    report: Report = json.loads(_native.system_report())
    report["torch"] = {"version": str(torch.__version__), "cuda": torch.version.cuda}
    report["advice"] = list(advice(report))
    if arguments.json:
        print(json.dumps(report, indent=2))
        return 0

    console = plain_console()
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in facts(report):
        table.add_row(label, text)
    console.print(table)
    for paragraph in report["advice"]:
        console.print(f"\n{paragraph}", soft_wrap=True)
    return 0


def facts(report: Report) -> Iterator[tuple[str, str]]:
    cpu, driver, nvrtc, cache = (report[part] for part in ("cpu", "driver", "nvrtc", "cache"))
    cuda = report["torch"]["cuda"]
    yield "Foveate", report["version"]
    yield "PyTorch", f"{report['torch']['version']}, {f'for CUDA {cuda}' if cuda else 'no CUDA'}"
    yield "Back ends", ", ".join(report["backends"])
    yield "CPU", f"{cpu['instruction_set']}, {cpu['threads']} threads"
    yield "Driver", driver.get("error") or f"CUDA {driver['version']}"
    yield "NVRTC", nvrtc.get("error") or f"{nvrtc['version']}, {nvrtc['path']}"
    for device in report["devices"]:
        lines = [
            f"{device['name']}, compute capability {device['capability']}, "
            f"{device['multiprocessors']} multiprocessors",
            f"served by: {', '.join(device['backends']) or 'no back end'}",
            *device["obstacles"],
        ]
        yield f"GPU {device['index']}", "\n".join(lines)
    contents = f"{cache['entries']} kernels, {cache['bytes'] / 1e6:.1f} MB"
    state = contents if cache["usable"] else f"not usable: {cache['error']}"
    yield "Kernel cache", f"{cache['folder']}\n{state}"


def advice(report: Report) -> Iterator[str]:
    if not report["devices"]:
        # All else that can be missing matters only to a GPU.
        if "error" in report["driver"]:
            yield (
                "Foveate will run on the CPU. To use an NVIDIA GPU, install its driver, check that "
                "`nvidia-smi` lists the GPU, and that CUDA_VISIBLE_DEVICES doesn't hide it."
            )
        else:
            yield "Foveate will run on the CPU: the driver shows no GPU. See CUDA_VISIBLE_DEVICES."
        return

    if not report["torch"]["cuda"]:
        yield "This PyTorch was built without CUDA. Install a CUDA build, which also brings NVRTC."
    if "error" in report["nvrtc"]:
        yield (
            "GPU kernels need NVRTC 12 or 13. Run `pip install nvidia-cuda-nvrtc` (for CUDA 12: "
            "nvidia-cuda-nvrtc-cu12), or set FOVEATE_NVRTC to the path of libnvrtc.so."
        )
    else:
        for device in report["devices"]:
            if not device["backends"]:
                yield f"No back end serves GPU {device['index']}: use another GPU, or the CPU."
    if not report["cache"]["usable"]:
        yield (
            "Without the kernel cache, every process compiles its kernels again. Set "
            "FOVEATE_CACHE_DIR to a folder that only you can write to."
        )
