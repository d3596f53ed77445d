"""The manual's programs run."""

import os
import re
from pathlib import Path

import pytest

MANUAL = Path(os.environ.get("COFFERDAM_MANUAL", Path(__file__).parents[3] / "docs/python.md"))


@pytest.mark.parametrize("program", re.findall(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL), ids=len)
def test_a_program_of_the_manual_runs(program, project, python, monkeypatch):
    (project / "README.md").write_text("one line\n")
    monkeypatch.chdir(project)
    process = python(program)
    assert process.communicate(timeout=60)[0] and process.returncode == 0
