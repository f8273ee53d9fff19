"""The docs' examples run, and the source keeps to the layers that the docs describe."""

import ast
import doctest
import graphlib
import inspect
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest
from gguf_files import write_gguf

import rowfold as rf

ROOT = Path(__file__).parent.parent
LLAMA = ROOT / "tests" / "data" / "models" / "llama-q8_0.gguf"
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
    shutil.copy(LLAMA, "llama.gguf")
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(block, namespace)
    assert namespace.keys() & {"rf", "rowfold"}


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_examples_run(example, model, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    launcher = torchrun.split() if example.stem == "sharded" else []
    arguments = {"gguf_layers": [model], "generate": [LLAMA]}.get(example.stem, [])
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


@pytest.mark.parametrize("name", [n for n in rf.__all__ if inspect.isfunction(getattr(rf, n))])
def test_help_explains_each_argument_and_its_example_is_right(name, model, monkeypatch):
    monkeypatch.chdir(model.parent)
    function = getattr(rf, name)
    for parameter in inspect.signature(function).parameters if "Args:" in function.__doc__ else ():
        assert re.search(rf"^    {parameter}: \S", function.__doc__, re.MULTILINE), parameter
    example = doctest.DocTestParser().get_doctest(
        function.__doc__, {"rf": rf, "np": np}, name, "", 0
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


# From the top down. Parts on one line do not import each other.
LAYERS = [
    "__main__", "cli", "demo nn", "frameworks", "__init__", "fusion storage",
    "api math ops stored_names", "operations", "quantized", "runtime", "cpu gpu", "codegen",
    "planning", "graph", "numerics", "scalars", "support",
]  # fmt: skip
UPWARD = {"rowfold.runtime.calls": {"rowfold.frameworks.pytorch.dynamo"}}  # see `for_dynamo`


def test_imports_point_down_the_layers_and_form_no_cycle():
    source = ROOT / "src"
    modules = {
        ".".join(path.relative_to(source).with_suffix("").parts).removesuffix(".__init__"): path
        for path in source.rglob("*.py")
    }
    depth = {part: n for n, line in enumerate(LAYERS) for part in line.split()}
    imported = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):  # inside functions too
            if isinstance(node, ast.ImportFrom):
                members = (f"{node.module}.{alias.name}" for alias in node.names)
                imported[name] |= {m if m in modules else node.module for m in members}
            elif isinstance(node, ast.Import):
                imported[name] |= {alias.name for alias in node.names}
        imported[name] -= UPWARD.get(name, set())
        for other in imported[name] & modules.keys():
            own, theirs = ([*module.split("."), "__init__"][1] for module in (name, other))
            assert own == theirs or depth[own] < depth[theirs], f"{name} imports {other}"
    graphlib.TopologicalSorter(imported).prepare()
