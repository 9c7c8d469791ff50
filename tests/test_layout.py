import ast
import re
import subprocess
import sys
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
TRANSFORMERS = re.compile(r"^ *(from|import) transformers\b", re.MULTILINE)
MAY_IMPORT = {
    "sdk": {"app", "engine"},
    "app": {"benchmarks", "export", "calibration", "training", "models", "engine", "kernels"},
    "benchmarks": {"export", "calibration", "training", "models", "engine", "kernels"},
    "export": {"models", "engine"},
    "calibration": {"engine"},
    "training": {"models", "calibration", "engine"},
    "models": {"engine"},
    "engine": {"kernels"},
    "kernels": set(),
}


def imports(folder):
    """The folders and the outside packages that a folder's files import, at any depth."""
    inside, outside = set(), set()
    for path in (ROOT / folder).rglob("*.py"):
        depth = len(path.relative_to(ROOT).parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                outside |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.level in (0, depth):
                (inside if node.level else outside).add(node.module.split(".")[0])
    return inside, outside


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_point_downwards(folder):
    inside, outside = imports(folder)
    assert inside <= MAY_IMPORT[folder]
    assert "lesioncap" not in outside
    assert "torch" not in outside or folder not in ("engine", "calibration", "kernels")


def test_no_network_that_ships_comes_from_transformers():
    files = (path for folder in MAY_IMPORT.keys() - {"benchmarks"} for path in (ROOT / folder).rglob("*.py"))
    users = {path.relative_to(ROOT).as_posix() for path in files if TRANSFORMERS.search(path.read_text("utf-8"))}
    assert users == {"models/pretrained/tokenizer.py", "training/colitis/teacher.py"}


def import_graph(root, folders):
    """Each module's name, and the modules that it imports, whether at its top or within a function."""
    paths = {}
    for path in (path for folder in folders for path in (root / folder).rglob("*.py")):
        paths[".".join(("lesioncap", *path.relative_to(root).with_suffix("").parts)).removesuffix(".__init__")] = path
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = resolve_name("." * node.level + (node.module or ""), package)
                graph[name] |= {child if (child := f"{base}.{alias.name}") in paths else base for alias in node.names}
    return graph


def test_imports_form_no_cycle():
    graph = import_graph(ROOT, MAY_IMPORT)
    assert "lesioncap.engine.io.video" in graph["lesioncap.engine.frames"]  # an import within a function
    TopologicalSorter(graph).prepare()  # raises CycleError, which lists the modules


def test_no_source_folder_holds_more_than_twelve_files():
    files = (path for folder in MAY_IMPORT for path in (ROOT / folder).rglob("[!.]*") if path.is_file())
    counts = Counter(path.parent for path in files if path.suffix != ".pyc")
    bundles = {path.parent for path in ROOT.glob("engine/bundles/*/manifest.json")}
    assert not {folder: count for folder, count in counts.items() if count > 12 and folder not in bundles}


def test_the_demo_needs_only_the_base_install(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["torch", "transformers", "onnx", "onnx_ir", "sklearn", "huggingface_hub", "cuda"]))
from lesioncap.app.cli.main import main
assert main(["demo", "--device", "cpu"]) == 0 and main(["info"]) == 0
sys.exit(main(["train", "lux-mini", "--data", ".", "--out", "x"]))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.endswith('train needs the `train` extra: in the checkout, run pip install ".[train]".\n')
    assert len(list((tmp_path / "lesioncap-demo").glob("*.png"))) == 3
