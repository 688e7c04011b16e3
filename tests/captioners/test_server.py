"""openai: models, against a scripted server and a real one."""

import functools
import logging
import time
from collections import Counter

import pytest
import requests
from PIL import Image

import ray_caption
from ray_caption import InputError, TemporaryError
from tests.support import local
from tests.support.chat_server import CUT_OFF, completion, failure
from tests.support.local import rows_by_name
from tests.support.running import running, wait_for
from tests.support.s3_server import free_port
from tests.support.scenes import write_photos, write_strips
from tests.support.web_server import dripping_server

KEY = "sk-very-secret"


@pytest.fixture
def photos(tmp_path):
    return write_strips(tmp_path / "photos", range(10, 16))


@pytest.fixture
def caption(server, photos, out):
    return functools.partial(local.caption, photos, out, model="openai:seer", endpoint=server.endpoint, request_tries=3)


def test_each_photo_is_sent_once_in_its_own_shape_and_tokens_are_counted(caption, server, photos, out):
    Image.new("RGB", (2000, 1000)).save(photos / "large.jpg")
    (photos / "bad.jpg").write_text("no photo")
    run = caption()
    rows = rows_by_name(out)
    assert (rows["12"]["caption"], rows["large"]["caption"]) == ("A photo of 12 by 20.", "A photo of 512 by 256.")
    assert (run.succeeded, run.failures, run.input_tokens, run.output_tokens) == (7, {"corrupt": 1}, 70, 21)
    assert caption().planned == 0
    assert sum(not request.is_probe for request in server.requests) == 7


@pytest.mark.parametrize("fault", [failure(429), failure(500), failure(503), CUT_OFF, (200, "<html>"), "silence"])
def test_a_passing_fault_is_tried_again(caption, server, out, fault):
    tries = Counter()

    def script(request):
        tries[request.image.width] += 1
        if tries[request.image.width] == 1:
            return time.sleep(3) if fault == "silence" else fault
        return None

    server.script = script
    assert caption(request_seconds=2 if fault == "silence" else 60).succeeded == 6
    assert rows_by_name(out)["13"]["caption"] == "A photo of 13 by 20."
    assert min(tries.values()) >= 2


def test_retry_after_holds_back_every_request(caption, server):
    server.script = lambda request: failure(429, Retry_After="1") if len(server.requests) == 2 else None
    assert caption(requests_in_flight=1).succeeded == 6
    assert server.requests[2].time - server.requests[1].time >= 1


def test_a_bad_reply_costs_only_its_row(caption, server, out):
    answers = {
        10: failure(400, "unsafe image"),
        11: failure(500, "cannot decode"),
        12: completion(" "),
        13: completion("A dog that", "length"),
        14: completion("A dog. It runs. And th", "length"),
        15: completion("Half of an emoji \ud83d"),
    }
    server.script = lambda request: answers.get(request.image.width)
    run = caption(prompt="Describe it.")
    rows = rows_by_name(out)
    assert run.failures == {"refused": 2, "no_caption": 2}
    assert "unsafe image" in rows["10"]["error"] and "max_tokens" in rows["13"]["error"]
    assert (rows["14"]["caption"], rows["15"]["caption"]) == ("A dog. It runs.", "Half of an emoji ?")
    assert run.output_tokens == 4 * 3, "a useless reply is paid for too"


@pytest.mark.parametrize("status", [500, 503, 429])
def test_an_outage_marks_nothing_as_bad(caption, server, out, status):
    server.script = lambda request: failure(status) if len(server.requests) > 3 else None
    with pytest.raises(TemporaryError):
        caption(requests_in_flight=1)
    kinds = Counter(row["error_kind"] for row in rows_by_name(out).values())
    assert kinds[None] == 2 and set(kinds) == {None, "unreachable"}
    server.script = lambda request: None
    assert caption().succeeded == 4
    assert all(row["caption"] for row in rows_by_name(out).values())


@pytest.mark.parametrize(
    ("answer", "advice"),
    [
        (failure(401, f"Wrong key {KEY}"), "OPENAI_API_KEY"),
        (failure(404, "no such model"), "model's name"),
        (failure(400, "this model takes only text"), "takes no image"),
        (failure(307, Location="/elsewhere"), "endpoint"),
    ],
)
def test_a_wrong_key_or_model_stops_the_job_at_once(caption, server, out, monkeypatch, answer, advice):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    server.script = lambda request: answer
    with pytest.raises(InputError, match=advice) as raised:
        caption()
    assert KEY not in str(raised.value)
    assert len(server.requests) == 1 and not list(out.glob("*.parquet"))


def test_the_key_and_the_server_are_never_stored(caption, server, photos, out, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "ray_caption")
    monkeypatch.setenv("OPENAI_API_KEY", KEY + "\n")
    server.script = lambda request: failure(400, f"{request.key} may not") if request.image.width == 10 else None
    caption()
    assert {request.key for request in server.requests} == {f"Bearer {KEY}"}
    stored = "".join(path.read_text() for path in out.rglob("*.json")) + str(rows_by_name(out))
    assert KEY not in stored + caplog.text and "127.0.0.1" not in stored
    with pytest.raises(InputError, match="name it in every run"):
        local.caption(photos, out)
    with pytest.raises(InputError, match="plain URL") as raised:
        caption(endpoint=f"http://me:{KEY}@127.0.0.1/v1")
    assert KEY not in str(raised.value)


def test_a_server_that_wants_the_new_name_of_max_tokens_gets_it(caption, server):
    server.script = lambda request: failure(400, "Use max_completion_tokens") if "max_tokens" in request.body else None
    assert caption(max_tokens=77).succeeded == 6
    assert server.requests[-1].body["max_completion_tokens"] == 77


def test_a_prompt_takes_values_from_the_list_as_text(server, photos, out):
    (photos / "list.csv").write_text("file_name,product,price\n10.png,{price} {0} }{,5\n11.png,,6\n")
    caption = functools.partial(local.caption, photos / "list.csv", out, endpoint=server.endpoint)
    with pytest.raises(InputError, match="{prodct}.*It has product, price"):
        caption(model="openai:seer", prompt="{prodct}")
    server.script = lambda request: completion(request.prompt)
    caption(model="openai:seer", prompt="{{{product}}} for {price}")
    assert [row["caption"] for row in rows_by_name(out).values()] == ["{{price} {0} }{} for 5", "{} for 6"]
    with pytest.raises(InputError, match="made with prompt .*, not 'Other'"):
        caption(prompt="Other")
    assert caption().planned == 0, "the output keeps its prompt"
    assert caption(prompt="Other", upgrade=True).succeeded == 2
    assert {row["caption"] for row in rows_by_name(out).values()} == {"Other"}


def test_the_captioner_classes_take_it(server, photos):
    captioner = ray_caption.Captioner("openai:seer", endpoint=server.endpoint)
    assert captioner.caption(photos / "10.png").text == "A photo of 10 by 20."
    server.script = lambda request: completion(request.prompt)
    batched = ray_caption.BatchCaptioner("openai:seer", endpoint=server.endpoint, prompt="In {language}")
    batch = {"image": [photos / "gone.png", photos / "10.png"], "language": ["German", "French"]}
    assert batched(batch)["caption"] == ["", "In French"]


@pytest.mark.slow
def test_on_ray_all_workers_together_keep_to_the_cap(ray_cluster, server, tmp_path, out):
    write_photos(tmp_path / "many", range(160))
    server.script = lambda request: time.sleep(0.5)
    run = ray_caption.caption(tmp_path / "many", out, model="openai:seer", endpoint=server.endpoint, workers=2)
    assert run.succeeded == len(rows_by_name(out)) == 160
    assert 8 < server.most_open <= 32
    server.script = lambda request: failure(401)
    with pytest.raises(InputError, match="OPENAI_API_KEY"):
        ray_caption.caption(tmp_path / "many", tmp_path / "other", model="openai:seer", endpoint=server.endpoint)


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_a_real_server_gives_the_captions_that_the_model_gives_here(tiny_vlm, tmp_path, out):
    write_photos(tmp_path / "photos", range(6))
    port = free_port()

    def is_up():
        try:
            return requests.get(f"http://127.0.0.1:{port}/health", timeout=5).ok
        except requests.ConnectionError:
            return False

    asked = {"prompt": "ball on grass", "max_tokens": 40, "max_failed_share": 1}
    arguments = ["serve", tiny_vlm, "--host", "127.0.0.1", "--port", port, "--device", "cpu", "--dtype", "float32"]
    with running(tmp_path / "log", *arguments, module="transformers.cli.transformers"):
        wait_for(is_up)
        run = local.caption(
            tmp_path / "photos", out, model=f"openai:{tiny_vlm}", endpoint=f"http://127.0.0.1:{port}/v1", **asked
        )
    local.caption(tmp_path / "photos", tmp_path / "here", model=f"hf:{tiny_vlm}", tiles=True, **asked)
    served, here = (
        {name: row["caption"] for name, row in rows_by_name(each).items()} for each in (out, tmp_path / "here")
    )
    assert served == here and len(set(served.values())) > 2
    assert run.input_tokens > 0


def test_an_account_that_runs_empty_stops_the_job_and_blames_no_photo(caption, server, out):
    server.script = lambda request: failure(400, "credit balance too low") if len(server.requests) > 3 else None
    with pytest.raises(TemporaryError, match="credit balance"):
        caption(requests_in_flight=1, batch_size=6)
    assert Counter(row["error_kind"] for row in rows_by_name(out).values()) == {None: 2, "unreachable": 4}
    with pytest.raises(InputError, match="account.*credit balance"):
        caption()
    server.script = lambda request: None
    assert caption().succeeded == 4


def test_a_server_that_drips_its_headers_is_given_up_on(caption):
    with dripping_server(400) as url:
        started = time.monotonic()
        with pytest.raises(TemporaryError, match="no whole answer"):
            caption(endpoint=url, request_seconds=0.3, request_tries=1)
        assert time.monotonic() - started < 15
