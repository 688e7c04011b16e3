"""openai: models, against a scripted server and a real one."""

import functools
import logging
import threading
import time
from collections import Counter

import pytest
import requests
from PIL import Image

import ray_caption
from ray_caption import InputError, RayCaptionError, TemporaryError
from ray_caption.config.job_file import load_job, parse_assignment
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
def test_on_ray_requests_stay_open_across_the_ends_of_blocks(ray_cluster, server, tmp_path, out):
    write_photos(tmp_path / "many", range(60))
    full = threading.Event()

    def wait_until_full(request):
        if server.most_open >= 24:
            full.set()
        if not request.is_probe:
            full.wait(20)

    server.script = wait_until_full
    settings = {"workers": 1, "batch_size": 10, "requests_in_flight": 24}
    run = ray_caption.caption(tmp_path / "many", out, model="openai:seer", endpoint=server.endpoint, **settings)
    assert (run.succeeded, server.most_open, len(server.requests)) == (60, 24, 61)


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
    local.caption(
        tmp_path / "photos", tmp_path / "here", model=f"hf:{tiny_vlm}", tiles=True, precision="float32", **asked
    )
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


def test_thinking_parts_and_filters_are_read_as_servers_send_them(caption, server, out):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hmm."}]}, {"type": "text", "text": "A ball."}]
    answers = {
        10: completion(parts),
        11: completion("A ball.", reasoning="Hmm."),
        12: completion("<think>Hmm.</think>Sure! A ball."),
        13: (200, {"choices": [{"finish_reason": "content_filter: PROHIBITED_CONTENT", "index": 0}]}),
        14: completion("I'm sorry, I can't help with that."),
        15: completion(None, refusal="No."),
    }
    server.script = lambda request: answers.get(request.image.width)
    assert caption().failures == {"refused": 3}
    assert [rows_by_name(out)[name]["caption"] for name in ("10", "11", "12")] == ["A ball."] * 3
    assert caption().planned == 0 and len(server.requests) == 1 + 6


@pytest.mark.parametrize(
    "thinking",
    [
        completion(None, "length", reasoning_content="Hmm."),
        completion("", "length"),
        completion("<think>It is grey. It may", "length"),
        completion("A grey square.", tokens=100, reasoning="Hmm."),
    ],
)
def test_a_model_that_thinks_its_tokens_away_is_stopped_at_the_test_image(caption, server, out, thinking):
    server.script = lambda request: None if request.body.get("reasoning_effort") == "none" else thinking
    with pytest.raises(InputError, match="max_tokens.*request_options"):
        caption()
    assert len(server.requests) == 1
    assert caption(request_options={"reasoning_effort": "none", "temperature": None}, limit=2).succeeded == 2
    assert caption().succeeded == 4, "the output keeps its options"
    assert "temperature" not in server.requests[-1].body
    with pytest.raises(InputError, match="made with request options"):
        caption(request_options={"reasoning_effort": "high"})


@pytest.mark.parametrize(
    ("answer", "advice"),
    [(completion("A ball that", "length"), "max_tokens"), (completion('{"caption": "A ball.", "size": 3}'), "schema")],
)
def test_a_setting_that_wastes_every_row_costs_only_the_first_few(caption, server, answer, advice):
    server.script = lambda request: answer
    with pytest.raises(InputError, match=advice):
        caption(prompt="Go on.")
    assert len(server.requests) == 1 + 3
    server.script = lambda request: answer if request.is_probe else None
    assert caption(prompt="Go on.").succeeded == 6
    assert len(server.requests) == 4 + 1 + 6


def test_a_model_that_sees_nothing_in_the_test_image_goes_on(caption, server):
    server.script = lambda request: completion("I don't see an image.") if request.is_probe else None
    assert caption().succeeded == 6


def test_a_server_that_refuses_only_the_temperature_gets_none(caption, server):
    server.script = lambda request: failure(400, "'temperature' is fixed") if "temperature" in request.body else None
    assert caption().succeeded == 6
    assert server.requests[-1].body["max_tokens"] == 128


def test_a_used_up_quota_is_not_tried_again_and_loses_no_caption(caption, server, out):
    empty = 429, {"error": {"message": "Quota exceeded", "type": "insufficient_quota", "code": "insufficient_quota"}}
    server.script = lambda request: empty if len(server.requests) > 3 else None
    with pytest.raises(RayCaptionError, match="Quota exceeded"):
        caption(requests_in_flight=1)
    assert Counter(row["error_kind"] for row in rows_by_name(out).values())[None] == 2
    server.requests.clear()
    server.script = lambda request: empty
    with pytest.raises(InputError, match="Quota exceeded.*account"):
        caption()
    assert len(server.requests) == 1


def test_an_error_in_a_list_is_read_as_gemini_sends_it(caption, server):
    server.script = lambda request: (404, [{"error": {"code": 404, "message": "No such model"}}])
    with pytest.raises(InputError, match="404 No such model. Check"):
        caption()


def test_azures_endpoint_keeps_its_version_and_gets_its_header(caption, server, monkeypatch):
    assert caption(limit=1).succeeded == 1 and server.requests[-1].key is None
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert caption(endpoint=f"{server.endpoint}/chat/completions?api-version=2024-10-21").succeeded == 5
    assert server.requests[-1].path == "/v1/chat/completions?api-version=2024-10-21"
    assert server.requests[-1].headers["api-key"] == KEY
    with pytest.raises(InputError, match="plain URL"):
        caption(endpoint=f"{server.endpoint}?api-version=1&key={KEY}")


def test_requests_go_through_the_proxy_of_the_environment(caption, server, monkeypatch):
    monkeypatch.setenv("http_proxy", server.endpoint.removesuffix("/v1"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert caption().succeeded == 6
    assert server.requests[-1].path == f"{server.endpoint}/chat/completions", "only a proxy is sent the whole URL"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"request_options": {"stream": True}}, "cannot set stream"),
        ({"request_options": {"max_completion_tokens": 9}}, "setting `max_tokens`"),
        ({"request_options": {"extra": {"api_key": KEY}}}, "cannot hold a secret"),
        ({"request_options": {"top_k": 3}}, "does not take top_k"),
        ({"request_options": {"top_k": 3}, "model": "python:json:loads"}, "is for openai:"),
    ],
)
def test_a_wrong_request_option_is_named(caption, server, settings, message):
    server.script = lambda request: failure(400, "Unknown field: top_k")
    with pytest.raises(InputError, match=message):
        caption(**settings)


def test_request_options_keep_their_types_in_a_job_file_and_on_the_command_line(tmp_path):
    typed = "{effort: none, top_p: 0.5, user: '7', template: {think: false}, temperature: null}"
    wanted = {"effort": "none", "top_p": 0.5, "user": "7", "template": {"think": False}, "temperature": None}
    (tmp_path / "job.yaml").write_text(f"caption:\n  request_options: {typed}")
    assert load_job(tmp_path / "job.yaml", {}).caption.request_options == wanted
    assert parse_assignment(f"request_options={typed}") == ("request_options", wanted)
