import json
import subprocess
import sys

import pytest

import ray_caption
from tests.support.scenes import scene_bytes, write_dataset, write_photos


def test_help_imports_neither_torch_nor_ray():
    command = [sys.executable, "-X", "importtime", "-m", "ray_caption", "caption", "--help"]
    result = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "--beam-size" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "ray", "pyarrow"}


def test_each_command_is_a_public_function():
    from ray_caption.cli.commands import app

    names = {command.callback.__name__ for command in app.registered_commands}
    assert names == {name for name in ray_caption.__all__ if name.islower()} - {
        "estimate"
    }  # That is `caption --dry-run`.
    assert all(callable(getattr(ray_caption, name)) for name in names)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("caption nowhere -o out", "nowhere does not exist."),
        ("caption . -o out", "No images were found"),
        ("caption .", "Name the images and an output folder"),
        ("caption . -o out --beam-size 0", "caption.beam_size cannot be 0"),
        ("caption . -o out --set beam_sise=2", "Did you mean caption.beam_size?"),
        ("caption . -o out --set train.epochs=2", "no effect on caption"),
        ("caption . -o out --set oops", "key=value"),
        ("caption . -o out --model nothing", "neither a model folder"),
        ("explain . -o page.html --set model=[a,b]", "Name one model"),
        ("extract .", "not a work folder"),
        ("run job.yaml", "does not exist"),
        ("status .", "neither a caption output nor a work folder"),
    ],
)
def test_a_mistake_gets_one_line_and_status_2(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = cli(*arguments.split())
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_unreachable_storage_asks_for_another_run(cli, tmp_path):
    from tests.support.s3_server import free_port

    nobody = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_port()}", "AWS_MAX_ATTEMPTS": "1"}
    result = cli("caption", "s3://bucket/photos", "-o", tmp_path, **nobody)
    assert result.returncode == 75
    assert "cannot be reached" in result.stderr


def test_results_go_to_standard_output_and_messages_do_not(cli, caption, tmp_path):
    write_photos(tmp_path / "photos", range(2))
    (tmp_path / "photos/\x1b[2J.jpg").write_bytes(scene_bytes(0))
    caption(tmp_path / "photos", tmp_path / "out")
    rerun = cli("caption", tmp_path / "photos", "-o", tmp_path / "out")
    assert [line.split()[0] for line in rerun.stdout.splitlines()] == [r"\x1b[2J.jpg", "0.jpg", "1.jpg"]
    assert "3 there already" in rerun.stderr
    assert json.loads(cli("status", tmp_path / "out", "--json").stdout)["succeeded"] == 3
    assert "finished, 3 done" in cli("status", tmp_path / "out").stdout
    assert len([json.loads(line) for line in cli("export", tmp_path / "out").stdout.splitlines()]) == 3


def test_prepare_and_status(cli, tmp_path):
    result = cli("prepare", write_dataset(tmp_path / "data", 12, 2, 1), "-o", tmp_path / "work", "--set", "min_count=1")
    images, vocabulary, topics, dropped = result.stdout.splitlines()
    assert (images, dropped) == ("15 images (12 train, 2 val, 1 test), 30 captions", "Images left out: none")
    assert vocabulary.startswith("Vocabulary: 10 words") and topics.startswith("Words fit to be topics: 7,")
    assert cli("status", tmp_path / "work").stdout == "Corpus: 15 images (12 train, 2 val, 1 test)\n"


def test_explain_takes_a_model(cli, tiny_model, tmp_path):
    write_photos(tmp_path / "photos", range(2))
    result = cli("explain", tmp_path / "photos", "-o", tmp_path / "page.html", "--model", tiny_model)
    assert result.returncode == 0 and "shows 2 photos" in result.stderr, result.stderr
