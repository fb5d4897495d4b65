"""Builds one of ggml's GPU back ends, checks Pyrosome's answers on it, and times its engine beside libllama.

This is run.py in the archive that scripts/gpu-kit writes. It exits with 1 if an answer is wrong or a step fails.
"""

import argparse
import json
import os
import select
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import shapes

KIT = Path(__file__).resolve().parent
PROGRAM = str(KIT / "pyrosome")
# ggml's name for each back end, and for its first device.
BACK_ENDS = {
    "cuda": ("cuda", "CUDA0"),
    "rocm": ("hip", "ROCm0"),
    "vulkan": ("vulkan", "Vulkan0"),
    "none": (None, "cpu"),
}
MANY_STREAMS = 32
GRANULE = 256
START_SECONDS, STOP_SECONDS, COMMAND_SECONDS = 300, 30, 3600


class Failure(Exception):
    pass


@dataclass(frozen=True)
class Figure:
    title: str
    streams: int
    key: str
    # The least that our speed should be, over libllama's.
    goal: float


FIGURES = [
    Figure("prefill", 1, "prefill_tokens_per_s", 1.0),
    Figure("1 stream", 1, "decode_tokens_per_s", 1.0),
    Figure(f"{MANY_STREAMS} streams", MANY_STREAMS, "decode_tokens_per_s", 1.3),
]


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def build(back_end: str, work: Path, jobs: int) -> Path:
    if not shutil.which("cmake"):
        raise Failure("CMake is not on PATH; install version 3.19 or later")
    folder = work / back_end
    settings = [f"-D{name}={value}" for name, value in os.environ.items() if name.startswith(("CMAKE_", "GGML_"))]
    settings += [f"-DPACKAGE={KIT / 'package'}", f"-DBACK_END={back_end}"]
    for command in (
        ["cmake", "-S", str(KIT / "modules"), "-B", str(folder), "--no-warn-unused-cli", *settings],
        ["cmake", "--build", str(folder), "--target", f"ggml-{back_end}", "--parallel", str(jobs)],
    ):
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise Failure(
                f"ggml's {back_end} back end does not build; put its compiler on PATH, and see the output above"
            )
    return folder / "bin" / f"libggml-{back_end}.so"


@contextmanager
def node(device: str) -> Iterator[str]:
    """A node on loopback that computes on `device` alone. Gives its address."""
    flags = ["--private", "--no-discovery", "--offline", "--port=0", "--listen=127.0.0.1:0", f"--device={device}"]
    with subprocess.Popen(
        [PROGRAM, "serve", *flags], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        assert child.stdin and child.stdout
        try:
            addresses = child.stdout.readline() if select.select([child.stdout], [], [], START_SECONDS)[0] else ""
            if not addresses:
                raise Failure(f"no node starts on {device}")
            yield f"http://{addresses.split()[0]}"
        finally:
            child.stdin.close()
            try:
                child.wait(STOP_SECONDS)
            except subprocess.TimeoutExpired:
                child.kill()


def bench(model: Path, engine: str, options: argparse.Namespace) -> dict[int, Any]:
    """What `pyrosome bench` prints, for each number of streams."""
    results = {}
    for streams in sorted({figure.streams for figure in FIGURES}):
        note(f"Timing {model.stem} on {engine} with --streams {streams}")
        with node(options.device) as url:
            flags = [f"--url={url}", f"--engine={engine}", f"--streams={streams}", f"--repeats={options.repeats}"]
            flags += [f"--prompt-tokens={options.prompt_tokens}", f"--max-tokens={options.max_tokens}"]
            if engine == "libllama":
                # In a larger pool it would also attend over what earlier runs have left there.
                longest = options.prompt_tokens * 3 // 2 + options.max_tokens
                flags.append(f"--pool={streams * (longest // GRANULE + 1) * GRANULE}")
            command = [PROGRAM, "bench", str(model), "--json", *flags]
            done = subprocess.run(command, capture_output=True, text=True, timeout=COMMAND_SECONDS)
        if done.returncode:
            raise Failure(f"{engine} with --streams {streams}: {done.stderr.strip()}")
        results[streams] = json.loads(done.stdout)
    return results


def compare(name: str, options: argparse.Namespace) -> list[str]:
    """A model's rows of the report."""
    note(f"Writing {name}")
    model = shapes.write(options.work, name)
    try:
        ours, theirs = bench(model, "native", options), bench(model, "libllama", options)
    finally:
        model.unlink()
    (options.work / f"{name}.json").write_text(json.dumps({"native": ours, "libllama": theirs}, indent=1))
    rows = []
    for figure in FIGURES:
        native, libllama = ours[figure.streams], theirs[figure.streams]
        ratio = native[figure.key] / libllama[figure.key]
        verdict = "met" if ratio >= figure.goal else "missed"
        if any(rank.get("ram_expert_layers") for rank in native["instance"]["ranks"]):
            verdict += ", with experts in RAM"
        speeds = f"{native[figure.key]:.1f} | {libllama[figure.key]:.1f}"
        rows.append(f"| {name} | {figure.title} | {speeds} | {ratio:.2f} | {figure.goal} | {verdict} |")
    return rows


def run(options: argparse.Namespace) -> None:
    options.work.mkdir(parents=True, exist_ok=True)
    # The user's own nodes and keys stay out of it.
    for name in ("PYROSOME_URL", "PYROSOME_API_KEY", "PYROSOME_CLUSTER_KEY"):
        os.environ.pop(name, None)
    os.environ["PYROSOME_HOME"] = str(options.work / "home")
    # Before the long build, since the program may need a newer system.
    if subprocess.run([PROGRAM, "--version"], timeout=START_SECONDS).returncode:
        raise Failure("the program does not start here; make the kit on a system that is as old as this one")
    back_end, first_device = BACK_ENDS[options.back_end]
    options.device = options.device or first_device
    if back_end:
        os.environ["GGML_BACKEND_PATH"] = str(build(back_end, options.work, options.jobs))
    if subprocess.run([PROGRAM, "check", f"--device={options.device}"], timeout=COMMAND_SECONDS).returncode:
        raise Failure(f"{options.device} does not pass `pyrosome check`, so nothing was timed")

    rows, failures = [], []
    for name in options.models:
        try:
            rows += compare(name, options)
        except (Failure, OSError, subprocess.TimeoutExpired) as error:
            failures.append(f"{name} was not timed: {error}")
    print(f"\nTokens a second on {options.device}, for {options.prompt_tokens} in and {options.max_tokens} out:\n")
    print("| Model | Figure | Native | libllama | Ratio | Goal | |", "|---" * 7 + "|", *rows, sep="\n", flush=True)
    if failures:
        raise Failure("\n".join(failures))


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError("give a whole number above 0")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    default_models = ["llama-8b", "qwen3-30b", "gpt-oss-20b"]
    option = parser.add_argument
    option("models", nargs="*", type=shapes.checked_name, default=default_models, help=", ".join(shapes.SHAPES))
    option(
        "--back-end", type=lambda text: text.strip().lower(), choices=BACK_ENDS, default="cuda", help="what to build"
    )
    option("--device", help="what to check and time (default: the back end's first GPU, or with none the CPU)")
    option("--work", type=lambda text: Path(text).resolve(), default=KIT / "work", help="for the build and the models")
    option("--jobs", type=positive, default=os.cpu_count() or 1, help="compilers at once")
    option("--prompt-tokens", type=positive, default=512)
    option("--max-tokens", type=positive, default=128)
    option("--repeats", type=positive, default=3)
    try:
        run(parser.parse_args())
    except (Failure, OSError, subprocess.TimeoutExpired) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
