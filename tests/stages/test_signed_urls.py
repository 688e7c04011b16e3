"""Lists whose URLs hold secrets: which of them are one photo, what is stored, and what a renewed list does."""

import json

import pandas as pd
import pyarrow as pa
import pytest

from ray_caption.config.parsing import parse
from ray_caption.config.settings import CaptionSettings
from ray_caption.distributed.executors import LocalExecutor
from ray_caption.stages.estimate import run_estimate
from ray_caption.storage.documents import fingerprint
from ray_caption.storage.tables import read_parquet, write_parquet
from tests.support.corrections import correct
from tests.support.scenes import scene_bytes
from tests.support.web_server import web_server


@pytest.fixture
def server():
    """It answers every path, with the scene that the path's last digit names."""
    with web_server() as server:
        server.script = lambda request: (200, {}, scene_bytes(int(request.path[-1])))
        yield server


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(caption, server, tmp_path, out):
    def run(*paths, **settings):
        (tmp_path / "urls.txt").write_text("\n".join(server.url + path for path in paths))
        return caption(tmp_path / "urls.txt", out, allow_private_urls=True, **settings)

    return run


def stored(out):
    rows = pd.read_parquet(out)
    assert rows.uri.is_unique and "planted" not in rows.to_json()
    return rows


def as_released(out, server, paths):
    """Give the rows these `uri`s, in their order, and the recipe the first format version."""
    (part,) = out.glob("part-*")
    rows = read_parquet(str(part))
    write_parquet(str(part), rows.set_column(0, "uri", pa.array([server.url + path for path in paths])))
    recipe = json.loads((out / "_captions.json").read_text())
    del recipe["has_earlier_uris"]
    (out / "_captions.json").write_text(json.dumps(recipe | {"format_version": 1}))


@pytest.mark.parametrize(
    "path",
    ["/render.jpg?token=planted{}", "/me?access_token=planted{}", "/a.jpg?OSSAccessKeyId=planted&x-oss-process=w_{}"],
)
def test_urls_that_differ_get_a_row_each_in_any_order(run, out, path):
    assert run(path.format(1), path.format(2), path.format(1)).succeeded == 2
    assert stored(out).source_version.nunique() == 2
    assert run(path.format(2), path.format(1)).planned == 0


def test_a_fresh_token_each_week_keeps_the_rows(run, out):
    for week, planned in enumerate([3, 0, 0]):
        assert run(*(f"/files/{n}/content?access_token=planted{week}{n}" for n in range(3))).planned == planned
    assert len(stored(out)) == 3


def test_a_refused_signature_is_tried_again(run, server, out):
    serve = server.script
    server.script = lambda request: (403, {}, b"") if "old" in request.path else serve(request)
    assert run("/a.jpg?sig=planted-old", "/old.jpg", "/b.jpg?sig=planted1").failures == {"denied": 2}
    again = run("/a.jpg?sig=planted2", "/old.jpg", "/b.jpg?sig=planted1")
    assert (again.planned, again.succeeded, again.failed_earlier) == (1, 1, 1)


def test_no_cell_and_no_entry_without_a_scheme_keeps_a_secret(caption, server, tmp_path, out):
    (tmp_path / "a.jpg").write_bytes(scene_bytes(1))
    link = "https://host.invalid/a.jpg?X-Amz-Signature=planted"
    paths = ["a.jpg", f"//127.0.0.1:{server.port}/b.jpg?X-Amz-Signature=planted"]
    columns = {"path": paths, "links": json.dumps([link, link]), "nested": [[{"src": link}]] * 2}
    pd.DataFrame(columns).to_parquet(tmp_path / "list.parquet")
    assert caption(tmp_path / "list.parquet", out).failures == {"private_url": 1}
    rows = stored(out)
    assert rows.uri[1] == f"https://127.0.0.1:{server.port}/b.jpg"
    assert json.loads(rows.links[0]) == [rows.nested[0][0]["src"]] * 2 == ["https://host.invalid/a.jpg"] * 2


def test_an_output_of_the_release_goes_on_with_one_list_at_a_time(run, server, out):
    lists = [["/a.jpg?key=planted0"], ["/b.jpg?key=planted1", "/c.jpg?key=planted2", "/c.jpg?key=planted3"]]
    run(*(f"/{number}" for number in range(4)))
    as_released(out, server, [*lists[0], *lists[1]])
    assert [run(*paths).planned for paths in lists] == [0, 0]
    assert len(stored(out)) == 4


def test_a_correction_to_a_row_of_the_release_loses_the_secret_too(run, server, out):
    run("/0")
    as_released(out, server, ["/a.jpg?key=planted0"])
    for text in ("Mine.", "Mine, and better."):
        correct(out, {f"{server.url}/a.jpg?key=planted0": text})
    assert run("/a.jpg?key=planted-new0").planned == 0
    assert stored(out).caption[0] == "Mine, and better."
    assert "planted" not in pd.read_parquet(out / "_review").to_json()


def test_a_row_of_the_release_loses_the_secret_in_its_path(run, server, out):
    run("/0")
    as_released(out, server, ["/a.jpg;jsessionid=planted0"])
    assert run("/a.jpg;jsessionid=planted-new0", "/b.jpg;jsessionid=planted1").succeeded == 1
    assert sorted(stored(out).uri) == [f"{server.url}/a.jpg", f"{server.url}/b.jpg"]


def test_a_dry_run_counts_the_rows_of_the_release_as_done(run, server, out, tmp_path):
    run("/a.jpg?key=planted0")
    as_released(out, server, ["/a.jpg?key=planted0"])
    settings = parse(CaptionSettings, {"input": tmp_path / "urls.txt", "output": out})
    assert run_estimate(settings, LocalExecutor()).planned == 0
    assert pd.read_parquet(out).uri[0].endswith("planted0"), "a dry run writes nothing"


def test_an_output_of_the_release_goes_on_and_loses_its_secrets(run, server, out):
    def hidden(field):
        return f"{field.partition('=')[0]}=hidden-{fingerprint(field)}"

    listed_as = {
        "/a.jpg?key=planted0": "/a.jpg?key=planted-new0",
        "/b.jpg?oh=planted1": "/b.jpg?oh=planted1",
        f"/files/2/content?{hidden('access_token=planted2')}": "/files/2/content?access_token=planted-new2",
        f"/get?{hidden('token=planted3')}": "/get?token=planted3",
        "/c.jpg": "/c.jpg?OSSAccessKeyId=planted&x-oss-process=w_4",
        "/d.jpg?private_token=planted5": "/d.jpg?private_token=planted5",
        "/d.jpg?private_token=planted6": "/d.jpg?private_token=planted6",
        "/e.jpg?q-signature=planted7": "/e.jpg?q-signature=planted-new7",
    }
    unlisted = ["/f.jpg?key=planted8", "/e.jpg?q-signature=planted-earlier"]
    run(*(f"/{number}" for number in range(10)))
    as_released(out, server, [*listed_as, *unlisted])
    versions = pd.read_parquet(out).source_version.tolist()
    for _ in range(2):
        again = run(*listed_as.values())
        assert (again.listed, again.planned, again.vanished) == (8, 0, 1)
        assert stored(out).source_version.tolist() == versions[:9]


def test_a_row_of_the_release_that_stood_for_two_urls_is_given_to_neither(run, server, out):
    run("/0", "/1")
    as_released(out, server, ["/render.jpg", "/a.jpg"])
    crops = (f"/a.jpg?OSSAccessKeyId=planted&x-oss-process=w_{number}" for number in (3, 4))
    assert run("/render.jpg?token=planted1", "/render.jpg?token=planted2", *crops).succeeded == 4
