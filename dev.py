"""Set up a checkout with nothing but Python, and run something in it.

python3 dev.py demo [OPTIONS]   the demo
python3 dev.py test [OPTIONS]   the tests; options go to pytest
python3 dev.py lint             ruff, mypy and the import rules
python3 dev.py pin              pin the latest releases in constraints.txt
"""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BIN = "Scripts" if os.name == "nt" else "bin"
ENVIRONMENT = ROOT / ".venv"
EXTRAS = ["grpc", "notify", "postgres", "serve"]


def run(*command: object) -> None:
    if code := subprocess.run([str(word) for word in command], cwd=ROOT, check=False).returncode:
        sys.exit(code)


def find_uv() -> str:
    tools = ROOT / ".tools" / BIN
    if not (shutil.which("uv") or shutil.which("uv", path=tools)):
        venv.create(tools.parent, with_pip=True)
        run(tools / "python", "-m", "pip", "install", "--quiet", "uv")
    return shutil.which("uv") or str(tools / "uv")


def install(*groups: str) -> None:
    uv = find_uv()
    if not ENVIRONMENT.exists():
        run(uv, "venv", "--quiet", ENVIRONMENT)  # on the Python of .python-version
    project = f".[{','.join(EXTRAS)}]" if groups else "."
    options = ["--python", ENVIRONMENT, "--constraints", "constraints.txt", "--editable", project]
    run(uv, "pip", "install", "--quiet", *options, *(f"--group={group}" for group in groups))


def main(task: str = "", *options: str) -> None:
    programs = ENVIRONMENT / BIN
    if task == "demo":
        install()
        run(programs / "spanbrake", "demo", *options)
    elif task == "test":
        install("test")
        run(programs / "pytest", "--numprocesses=auto", "--dist=worksteal", *options)
    elif task == "lint":
        install("test", "lint")
        run(programs / "ruff", "check")
        run(programs / "ruff", "format", "--check")
        run(programs / "mypy")
        run(programs / "lint-imports")
    elif task == "pin":
        sources = ["pyproject.toml", "--group=test", "--group=lint"]
        sources += [f"--extra={extra}" for extra in EXTRAS]
        plain = ["--quiet", "--universal", "--no-header", "--no-annotate", "--python-version=3.13"]
        output = ["--upgrade", "--output-file=constraints.txt"]
        run(find_uv(), "pip", "compile", *sources, *plain, *output)
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
