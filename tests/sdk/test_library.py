"""The C library, built from a wheel in an environment of its own, and run with no variable set."""

import json
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import numpy as np
import pytest
from clinical import tool
from hosting import encoded
from lesioncap.app.cli.main import main

ROOT = Path(__file__).parents[2]
OFFLINE = ("--quiet", "--no-deps", "--no-index", "--no-cache-dir", "--disable-pip-version-check")


def bare(*command):
    return subprocess.run(command, env={}, cwd="/", capture_output=True, text=True)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """It holds the wheel. The dependencies are links to this environment's, since the tests have no network."""
    folder = tmp_path_factory.mktemp("vendor") / "entorno é"
    left_out = shutil.ignore_patterns(".*", "weights", "tests", "build", "*.egg-info", "shared", "__pycache__")
    source = shutil.copytree(ROOT, folder.with_name("source"), ignore=left_out)
    tool(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-build-isolation", "-w", source / "dist", source)
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    tool(sys.executable, "-m", "pip", "--python", python, "install", *OFFLINE, *(source / "dist").iterdir())
    shutil.rmtree(source)
    (packages,) = folder.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "lesioncap" not in entry.name and entry.suffix != ".pth":
            (packages / entry.name).symlink_to(entry)
    return folder


@pytest.fixture(scope="module")
def sdk(environment):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    tool(environment / "bin/python", "-I", "-m", "lesioncap.app", "sdk", "--out", environment.with_name("my sdk"))
    return environment.with_name("my sdk")


@pytest.fixture(scope="module")
def picture(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("picture") / "côlon.png"
    path.write_bytes(encoded(frames[0]))
    return path


@pytest.fixture(scope="module")
def example(sdk):
    tool("cmake", "-S", sdk / "example", "-B", sdk / "build")
    tool("cmake", "--build", sdk / "build")
    return sdk / "build/caption"


def test_the_example_prints_the_command_lines_caption(example, picture, capsys):
    assert main(["caption", str(picture), "--json"]) == 0
    done = bare(example, picture)
    assert (done.returncode, done.stdout) == (0, json.loads(capsys.readouterr().out)["caption"] + "\n")
    done = bare(example, "missing.png")
    assert (done.returncode, done.stderr) == (1, "caption: missing.png cannot be read: no such file or directory.\n")


def test_a_c_sharp_caller_prints_it_too(sdk, picture, mini):
    tool("mcs", sdk / "example/Caption.cs", f"-out:{sdk / 'lib/Caption.exe'}")
    plain = shutil.copy(picture, picture.with_name("plain.png"))  # with no locale, Mono's arguments must be ASCII
    done = bare(shutil.which("mono"), sdk / "lib/Caption.exe", plain)
    assert (done.returncode, done.stdout) == (0, f"{mini.caption(picture).caption}\n")


def test_a_host_that_uses_and_misuses_it_gets_results_or_codes_and_is_left_alone(sdk, picture, frames, mini, tmp_path):
    linking = ["-I", sdk / "include", sdk / "lib/liblesioncap.so", f"-Wl,-rpath,{sdk / 'lib'}", "-pthread"]
    tool("c++", Path(__file__).with_name("host.cpp"), *linking, "-o", tmp_path / "host")
    np.array(frames[:6]).tofile(tmp_path / "raw")
    done = bare(tmp_path / "host", picture, tmp_path / "raw")
    assert (done.returncode, done.stderr) == (0, "")
    record, expected = json.loads(done.stdout), mini.caption(picture).to_dict()
    assert record.keys() == expected.keys() and record["source"] == str(picture)
    assert record["tokens"] == expected["tokens"]


def test_the_header_is_c_and_only_its_functions_are_exported(sdk):
    tool("cc", "-std=c99", "-Wall", "-Werror", "-pedantic", "-fsyntax-only", sdk / "include/lesioncap.h")
    symbols = [
        line.split() for line in tool("nm", "-D", "--defined-only", sdk / "lib/liblesioncap.so").stdout.splitlines()
    ]
    exported = {name for _, kind, name in symbols if kind == "T"}
    assert exported == set(
        re.findall(r"LESIONCAP_API [^(]*?(lesioncap_\w+)\(", (sdk / "include/lesioncap.h").read_text())
    )


def test_an_environment_beside_the_library_is_found_and_a_missing_one_is_a_sentence(sdk, environment, example, picture):
    try:
        environment.rename(hidden := environment.with_name("elsewhere"))
        done = bare(example, picture)
        assert done.returncode == 1 and done.stderr.startswith("caption: There is no Python at")
        (sdk / "python").symlink_to(hidden)
        assert bare(example, picture).stdout.startswith("MES 3")
        (sdk / "python").unlink()
        venv.create(sdk / "python", symlinks=True)
        assert bare(example, picture).stderr == "caption: Python cannot import lesioncap: No module named 'lesioncap'\n"
        shutil.rmtree(sdk / "python")
    finally:
        hidden.rename(environment)


def test_a_folder_with_other_files_is_not_overwritten(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("Mine.")
    assert main(["sdk", "--out", str(tmp_path), "--overwrite"]) == 1 and "is not empty" in capsys.readouterr().err
