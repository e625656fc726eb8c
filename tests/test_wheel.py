"""The build hook and its tags, with a compiler that only records what it is asked."""

import json
import platform
import shlex
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.requirements import Requirement
from packaging.tags import mac_platforms, sys_tags
from packaging.utils import parse_wheel_filename

import hatch_build
from jaxsparse.sparse.cpu import build

ROOT = Path(__file__).parents[1]
COMPILER = """
import json, sys
if "-o" in sys.argv:
    with open(sys.argv[sys.argv.index("-o") + 1], "w") as output:
        json.dump(sys.argv, output)
"""


@pytest.fixture
def build_wheel(tmp_path, monkeypatch):
    """Builds a wheel, and gives its tag and the contents of its libraries."""
    monkeypatch.delenv("JAXSPARSE_REQUIRE_KERNELS", raising=False)
    monkeypatch.setenv("CXX", shlex.join([sys.executable, "-S", "-c", COMPILER]))

    def build_wheel():
        (path,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
        (tag,) = parse_wheel_filename(Path(path).name)[-1]
        with zipfile.ZipFile(path) as wheel:
            names = [name for name in wheel.namelist() if name.endswith(".so")]
            return tag, {name: wheel.read(name) for name in names}

    return build_wheel


def pretend_macos(monkeypatch, python_platform, processor, target):
    monkeypatch.setattr(sysconfig, "get_platform", lambda: python_platform)
    monkeypatch.setattr(platform, "machine", lambda: processor)
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", target)


def test_the_wheel_has_the_library_that_is_looked_for_and_installs_here(build_wheel, monkeypatch):
    monkeypatch.delenv("MACOSX_DEPLOYMENT_TARGET", raising=False)
    tag, libraries = build_wheel()
    assert list(libraries) == [f"jaxsparse/sparse/cpu/{build.library_name()}"]
    assert (tag.interpreter, tag.abi) == ("py3", "none")
    assert tag.platform != "any"
    assert tag in sys_tags()


def test_without_a_compiler_the_wheel_is_pure_and_says_so(build_wheel, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    tag, libraries = build_wheel()
    assert (str(tag), libraries) == ("py3-none-any", {})
    assert "without its CPU kernels" in capsys.readouterr().err


def test_cibuildwheels_settings_forbid_a_wheel_without_kernels(build_wheel, monkeypatch, tmp_path):
    for name, value in pyproject()["tool"]["cibuildwheel"]["environment"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(RuntimeError, match=r"(?s)'no-such-compiler'.*JAXSPARSE_REQUIRE_KERNELS"):
        build_wheel()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("python_platform", "processor", "target", "expected"),
    [
        ("macosx-10.9-universal2", "arm64", "", "macosx_11_0_arm64"),
        ("macosx-10.13-universal2", "x86_64", "", "macosx_11_0_x86_64"),
        ("macosx-15.2-arm64", "arm64", "", "macosx_11_0_arm64"),
        ("macosx-11.0-arm64", "arm64", "10.9", "macosx_11_0_arm64"),
        ("macosx-11.0-arm64", "arm64", "14", "macosx_14_0_arm64"),
        ("macosx-11.0-arm64", "arm64", "14.6.1", "macosx_14_0_arm64"),
    ],
)
def test_macos_tags(python_platform, processor, target, expected, monkeypatch):
    pretend_macos(monkeypatch, python_platform, processor, target)
    tag, _ = hatch_build.target_platform()
    assert tag == expected
    assert tag in mac_platforms((15, 2), processor)


def test_on_macos_the_library_is_compiled_for_what_the_tag_says(build_wheel, monkeypatch):
    pretend_macos(monkeypatch, "macosx-10.9-universal2", "arm64", "14.6")
    tag, libraries = build_wheel()
    (arguments,) = map(json.loads, libraries.values())
    assert tag.platform == "macosx_14_0_arm64"
    assert "-arch arm64 -mmacosx-version-min=14.0" in " ".join(arguments)


def test_a_deployment_target_that_is_no_version(monkeypatch):
    pretend_macos(monkeypatch, "macosx-11.0-arm64", "arm64", "sonoma")
    with pytest.raises(ValueError, match="MACOSX_DEPLOYMENT_TARGET is 'sonoma'"):
        hatch_build.target_platform()


def test_the_headers_are_those_of_the_oldest_jax_that_is_allowed():
    """A library that was built with newer headers is refused by an older jaxlib."""
    settings = pyproject()
    dependencies = map(Requirement, settings["project"]["dependencies"])
    (jax,) = (each for each in dependencies if each.name == "jax")
    (oldest,) = (bound.version for bound in jax.specifier if bound.operator == ">=")
    for_the_build = map(Requirement, settings["build-system"]["requires"])
    pins = [str(each.specifier) for each in for_the_build if each.name == "jaxlib"]
    assert pins[0] == f"=={oldest}"


def pyproject():
    return tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
