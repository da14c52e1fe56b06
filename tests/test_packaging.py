import re
import subprocess
import sys
import tomllib
from pathlib import Path

from commands import run

import headwise

ROOT = Path(__file__).parent.parent
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_the_command_and_the_build_take_the_version_from_the_package():
    assert run("--version").stdout == f"headwise {headwise.__version__}\n"
    source = ROOT / SETTINGS["tool"]["hatch"]["version"]["path"]
    assert f'__version__ = "{headwise.__version__}"' in source.read_text(encoding="utf-8")


def test_each_core_dependency_has_a_floor_that_ci_can_pin():
    for requirement in SETTINGS["project"]["dependencies"]:
        assert re.fullmatch(r"[\w-]+>=[\d.]+", requirement)


def test_the_licence_file_is_the_one_declared():
    (name,) = SETTINGS["project"]["license-files"]
    title = (ROOT / name).read_text(encoding="utf-8").splitlines()[0]
    assert title == f"{SETTINGS['project']['license']} License"


def test_importing_every_name_loads_no_optional_library():
    code = (
        "from headwise import *; import sys; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
