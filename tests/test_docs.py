"""The docs' examples run, and the source keeps to the layers that the docs describe."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_files import write_gguf

import rowfold as rf

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in page.read_text()
]


@pytest.fixture
def model(tmp_path, random):
    def table():
        return gguf.quantize(
            random.standard_normal((64, 64), np.float32), gguf.GGMLQuantizationType.Q4_0
        ), "Q4_0"

    names = ["token_embd", *(f"blk.0.ffn_{name}" for name in ("gate", "up", "down"))]
    tensors = {f"{name}.weight": table() for name in names} | {
        "blk.0.ffn_norm.weight": np.ones(64, np.float32)
    }
    return write_gguf(
        tmp_path / "model.gguf", tensors, lambda writer: writer.add_layer_norm_rms_eps(1e-5)
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_in_the_docs_runs(page, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    assert namespace.keys() & {"rf", "rowfold"}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(example, model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    launcher = torchrun.split() if example.stem == "sharded" else []
    arguments = [model] if example.stem == "gguf_layers" else []
    done = subprocess.run(
        [sys.executable, *launcher, example, *arguments],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and done.stdout, done.stderr


def test_every_public_name_is_in_the_reference():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text()))
    assert {*rf.__all__, *rf.math.__all__} <= words


LAYERS = {"formulas": 1, "planning": 2, "cpu": 3, "gpu": 3, "interop": 4, "autograd": 6, "nn": 7}
LAYERS |= {"dtypes": 0, "settings": 0, "forks": 0, "cli": 7, "demo": 7, "__main__": 8}


def test_imports_point_down_the_layers():
    source = ROOT / "src" / "rowfold"
    for path in source.rglob("*.py"):
        own = path.relative_to(source).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("rowfold."):
                other = node.module.split(".")[1]
                assert LAYERS.get(other, 5) <= LAYERS.get(own, 5), f"{path} imports {node.module}"
                assert {own, other} != {"cpu", "gpu"}
