"""Runs the README with the real starter model. tests/manual/ runs every page, with tiny ones."""

from pathlib import Path

import pandas as pd
import pytest
from typer.testing import CliRunner

from ray_caption.artifacts.model_folder import STARTER_MODEL
from ray_caption.cli.commands import app
from tests.support.manual import ROOT, read_sections
from tests.support.scenes import write_photos


@pytest.mark.timeout(1200)  # It compiles and calibrates a large backbone.
def test_the_readmes_commands_run(ray_cluster, backbone_of, tmp_path, monkeypatch, capsys):
    backbone_of(STARTER_MODEL)
    monkeypatch.chdir(tmp_path)
    captions = write_photos(tmp_path / "photos", range(40))
    pd.DataFrame({"file_name": [Path(path).name for path in captions], "caption": captions.values()}).to_csv(
        "captions.csv"
    )
    steps = [words for section in read_sections(ROOT / "README.md") for words in section.steps]
    printed = {}
    # The job file is the reader's own.
    for command in (words[1:] for words in steps if words[0] == "ray-caption" and "JOB.yaml" not in words):
        result = CliRunner().invoke(app, command, catch_exceptions=False)
        assert result.exit_code == 0, (command, result.output)
        printed[command[0]] = result.output
    assert "CIDEr" in printed["evaluate"] and pd.read_parquet("captions").caption.count() == 40
    assert all("data:image/jpeg" in Path(page).read_text() for page in ("gallery.html", "page.html"))
    for code in (words[2] for words in steps if words[0] == "python"):
        exec(code, {})
    assert len(capsys.readouterr().out.split()) > 2
