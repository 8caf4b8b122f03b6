"""Checkpoints in an object store: a real S3 server on loopback."""

import io
import pathlib
import shutil
import sys
import threading
import warnings

import pytest
import safetensors.torch
import torch
from fsspec.registry import known_implementations
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise.engines.checkpoint import datafile, export, is_checkpoint, latest, locate, remove
from shardwise.engines.errors import ConfigError
from tests.engines.checkpoint import fixture
from tests.engines.checkpoint.faults import peak_growth
from tests.engines.checkpoint.training import (
    Model,
    Training,
    assert_equal,
    engine_named,
    plain,
    read_filled,
    refusal,
    resume,
    save_filled,
    train_and_save,
)
from tests.engines.conformance.harness import assert_close
from tests.s3 import s3  # noqa: F401

# ruff: noqa: F811


def on_ranks(pool, s3, function, *args, **kwargs):
    pool.run(s3.connect)
    return pool.run(function, *args, **kwargs)


def layers(engine, count, width, seed=0):
    """A stepped model of `count` square layers, whose momentum is as large as its weights."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(count)))
    model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1, 0.9))
    engine.forward_backward(model, torch.ones(1, width), None, lambda out, _: out.sum())
    engine.step(optimizer)
    return {"model": model, "optimizer": optimizer}


def test_a_run_resumes_from_a_store_under_another_engine_and_exports_to_it(ranks, s3):
    url = s3.url

    def script():
        with engine_named("fsdp") as engine:
            training = Training(engine)
            assert engine.load(f"{url}/run", missing_ok=True, **training.objects) is None
            for step in (1, 2):
                engine.save(
                    f"{url}/run/step-{step}", keep_last=1, background=True, **training.train(1).objects
                )
            engine.load(f"{url}/run")
            return latest(f"{url}/run")

    assert on_ranks(ranks(2), s3, script) == [f"{url}/run/step-2"] * 2
    assert len(s3.fs.find(url)) == 3
    assert_close(on_ranks(ranks(3), s3, resume, "sharded_ddp", f"{url}/run")[0], plain(4).state())
    expected = plain(2).model.state_dict()
    for name, read in [
        ("a.safetensors", safetensors.torch.load),
        ("a.pt", lambda raw: torch.load(io.BytesIO(raw))),
    ]:
        export(f"{url}/run", f"{url}/out/{name}", only="model")
        assert_close(dict(read(s3.fs.cat_file(f"{url}/out/{name}"))), dict(expected))
        with engine_named("single") as engine:
            engine.load(f"{url}/out/{name}", model=(model := Model()))
        assert_close(model.state_dict(), expected)


def test_checkpoints_of_both_formats_can_be_copied_between_a_disk_and_a_store(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(datafile, "_SMALLEST_PART_BYTES", 10_000)
    train_and_save("single", tmp_path / "up")
    train_and_save("single", f"{s3.url}/down")
    for source in (tmp_path / "up", fixture.PATH):
        s3.fs.put(str(source), f"{s3.url}/{source.name}", recursive=True)
    s3.fs.get(f"{s3.url}/down", str(tmp_path / "down"), recursive=True)
    assert len(list((tmp_path / "down").iterdir())) > 3
    for path in (f"{s3.url}/up", f"{s3.url}/down", tmp_path / "down", (tmp_path / "up").as_uri()):
        assert_equal(resume("single", path, 0), resume("single", tmp_path / "up", 0))
    with engine_named("single") as engine:
        objects = fixture.build(engine, seed=1)
        engine.load(f"{s3.url}/format_1", **objects)
        assert_equal(objects["model"].weight.detach(), torch.arange(15.0).view(5, 3) - 0.5)
        name = s3.fs.glob(f"{s3.url}/format_1/*rank1.bin")[0]
        s3.fs.pipe_file(name, s3.fs.cat_file(name)[::-1])
        assert f"{name} does not match" in refusal(engine.load, f"{s3.url}/format_1", **objects)


def test_any_bytes_come_back_from_any_cut_into_pieces_and_parts(tmp_path):
    @settings(max_examples=25)
    @given(st.lists(st.integers(0, 300), max_size=4), st.integers(30, 500), st.integers(30, 500))
    def check(lengths, piece_bytes, part_bytes):
        saved = [nn.Linear(length, 2, dtype=torch.bfloat16) for length in lengths if length]
        loaded = [nn.Linear(length, 2, dtype=torch.bfloat16) for length in lengths if length]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(datafile, "_SMALLEST_PIECE_BYTES", piece_bytes)
            patch.setattr(datafile, "_SMALLEST_PART_BYTES", part_bytes)
            engine.save(f"memory:/{tmp_path}", model=nn.ModuleList(saved), lengths=torch.tensor(lengths))
        assert engine.load(f"memory:/{tmp_path}", model=nn.ModuleList(loaded))["lengths"].tolist() == lengths
        assert_equal([one.state_dict() for one in loaded], [one.state_dict() for one in saved])

    with engine_named("single") as engine:
        check()
    remove(f"memory:/{tmp_path}")


def test_ranks_download_what_they_need_once_and_little_more(ranks, s3):
    url, weights = s3.url, 8 * 256 * 257 * 4

    def script(name, call, keywords):
        with engine_named(name, bucket_mb=1) as engine:
            objects = layers(engine, 8, 256, seed=call == "load")
            getattr(engine, call)(f"{url}/a", **{key: objects[key] for key in keywords})
            return engine.full_state_dict(objects["model"])

    saved = on_ranks(ranks(2), s3, script, "fsdp", "save", ["model", "optimizer"])[0]
    for size, name, keywords in [
        (2, "fsdp", ["model", "optimizer"]),
        (3, "fsdp", ["model"]),
        (3, "sharded_ddp", ["model"]),
    ]:
        s3.start()
        assert_equal(on_ranks(ranks(size), s3, script, name, "load", keywords)[0], saved)
        assert 1 <= s3.downloaded / (weights * len(keywords)) < 1.4


@pytest.mark.parametrize(
    ("damage", "finding"),
    [
        (lambda raw: raw[:-1], "bytes and was written with"),
        (lambda raw: raw[:20_000] + bytes([raw[20_000] ^ 1]) + raw[20_001:], "does not match its checksum"),
        (lambda raw: raw[:-1] + bytes([raw[-1] ^ 1]), "does not match its checksum"),
        (None, "is missing"),
    ],
    ids=["truncated", "weight", "checksum", "missing"],
)
def test_a_damaged_object_is_refused_by_name_before_anything_changes(s3, damage, finding):
    with engine_named("single") as engine:
        engine.save(f"{s3.url}/a", model=nn.Sequential(nn.Linear(9, 9), nn.Linear(99, 99)))
        (name,) = s3.fs.glob(f"{s3.url}/a/*.bin")
        s3.fs.pipe_file(name, damage(s3.fs.cat_file(name))) if damage else s3.fs.rm_file(name)
        model = nn.Sequential(nn.Linear(9, 9), nn.Linear(99, 99))
        before = engine.full_state_dict(model)
        message = refusal(engine.load, f"{s3.url}/a", model=model)
    assert f"s3://{name} " in message
    assert finding in message
    assert_equal(model.state_dict(), before)


def test_a_server_that_stops_during_a_save_or_a_load_loses_nothing(ranks, s3):
    url = s3.url

    def script(call, seed):
        with engine_named("fsdp", bucket_mb=1, timeout=6) as engine:
            objects = layers(engine, 4, 256, seed)
            before = engine.full_state_dict(objects["model"])
            message = refusal(getattr(engine, call), f"{url}/a", **objects)
            assert_equal(engine.full_state_dict(objects["model"]), before)
            return message

    with engine_named("single") as engine:
        engine.save(f"{url}/a", **(saved := layers(engine, 4, 256)))
    for call, moment, promise in [
        ("save", 1_000_000, "is unchanged"),
        ("load", 600_000, "nothing was changed"),
    ]:
        s3.stop_after(moment)
        for message in on_ranks(ranks(2), s3, script, call, seed=1):
            assert f"Cannot {call} {url}/a" in message
            assert promise in message
        s3.start()
    with engine_named("single") as engine:
        engine.load(f"{url}/a", **(loaded := layers(engine, 4, 256, seed=2)))
        assert_equal(loaded["model"].state_dict(), saved["model"].state_dict())
        engine.save(f"{url}/a", step=1)
    assert len(s3.fs.find(url)) == 2


@pytest.fixture
def impatient(s3, monkeypatch):
    """The driver's own retries are over at once."""
    monkeypatch.setattr(type(s3.fs), "retries", 1)


@pytest.mark.filterwarnings("ignore:The store of")
def test_a_store_that_is_down_never_passes_for_an_empty_one(s3, impatient, tmp_path):
    save_filled(f"{s3.url}/run/step-1", 1)
    s3.stop()
    with engine_named("single", timeout=0.5) as engine:
        assert "nothing was changed" in refusal(engine.load, f"{s3.url}/run", missing_ok=True)
    assert "Cannot look for checkpoints" in refusal(latest, f"{s3.url}/run")
    assert "Cannot export" in refusal(export, f"{s3.url}/run", tmp_path / "a.pt")


@pytest.mark.parametrize("request_with", [b"GET /", b"rank0.bin HTTP", b'{"format"'])
@pytest.mark.parametrize("call", [lambda url: save_filled(url, 2), read_filled], ids=["save", "load"])
def test_an_outage_is_waited_out_and_said_once(s3, impatient, call, request_with):
    save_filled(f"{s3.url}/a", 1)
    s3.when(lambda sent: request_with in sent, lambda: (s3.stop(), threading.Timer(0.7, s3.start).start()))
    with pytest.warns(UserWarning, match="is unavailable .* Trying again for up to 54 s") as warned:
        value = call(f"{s3.url}/a") or 2
    assert sum(one.category is UserWarning for one in warned) == 1
    assert read_filled(f"{s3.url}/a") == value
    assert len(s3.fs.find(s3.url)) == 2


@pytest.mark.filterwarnings("ignore:The store of")
@pytest.mark.parametrize(
    ("request_with", "promise"),
    [(b"rank0.bin HTTP", "is unchanged"), (b"shardwise.jsonl HTTP", "the earlier checkpoint or the new")],
)
def test_a_request_that_gets_no_answer_ends_with_the_timeout(s3, request_with, promise):
    save_filled(f"{s3.url}/a", 1)
    over = threading.Event()

    def fall_silent():
        s3.when(lambda _: True, fall_silent)
        over.wait()

    s3.when(lambda sent: request_with in sent and sent.startswith(b"PUT"), fall_silent)
    try:
        message = refusal(save_filled, f"{s3.url}/a", 2, timeout=2)
    finally:
        s3.stop()
        over.set()
    assert "no answer" in message
    assert promise in message
    s3.start()
    assert read_filled(f"{s3.url}/a") == 1


@pytest.mark.filterwarnings("ignore:The store of")
def test_a_commit_whose_answer_is_lost_is_found_to_have_arrived(s3, impatient):
    save_filled(f"{s3.url}/a", 1)
    is_answer = lambda content: b"HTTP/1.1 200" in content  # noqa: E731
    is_commit = lambda sent: sent.startswith(b"PUT") and b"shardwise.jsonl HTTP" in sent  # noqa: E731
    s3.when(is_commit, lambda: s3.when(is_answer, lambda: (s3.stop(), s3.start())))
    save_filled(f"{s3.url}/a", 2)
    assert read_filled(f"{s3.url}/a") == 2
    assert len(s3.fs.find(s3.url)) == 2


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("held", [b"rank0.bin HTTP", b"shardwise.jsonl HTTP"])
def test_of_two_jobs_that_save_to_one_url_the_earlier_is_told_and_the_later_stays(s3, held, exists):
    url = f"{s3.url}/last"
    if exists:
        save_filled(url, 0)
    s3.when(lambda sent: sent.startswith(b"PUT") and held in sent, lambda: save_filled(url, 2))
    assert "Another job has saved there" in refusal(save_filled, url, 1)
    assert read_filled(url) == 2
    assert len(s3.fs.find(s3.url)) == 2


@pytest.mark.parametrize("folder", ["{}", "memory:/{}"])
def test_the_same_holds_on_a_disk_and_in_a_store_without_conditional_writes(tmp_path, folder):
    path = folder.format(tmp_path)
    save_filled(path, 0)
    with engine_named("single") as engine, warnings.catch_warnings(action="ignore"):
        gate = threading.Event()
        threading.setprofile(lambda *_: threading.current_thread().name != "shardwise-save" or gate.wait())
        saving = engine.save(path, background=True, step=1)
        threading.setprofile(None)
        save_filled(path, 2)
        gate.set()
        assert "Another job has saved there" in refusal(saving.wait)
    assert read_filled(path) == 2
    assert len(locate(path).names()) == 2


@pytest.mark.filterwarnings("ignore:The store of")
@pytest.mark.parametrize(
    ("code", "status"), [("ServiceUnavailable", 503), ("NotImplemented", 501), ("PreconditionFailed", 412)]
)
def test_a_server_that_is_busy_or_refuses_conditions_still_gets_the_checkpoint(s3, monkeypatch, code, status):
    from botocore.exceptions import ClientError
    from s3fs.errors import translate_boto_error

    upload, refused = type(s3.fs)._pipe_file, []

    async def pipe_file(self, path, data, **condition):
        if condition and (status != 503 or len(refused) < 2):
            refused.append(path)
            answer = {"Error": {"Code": code}, "ResponseMetadata": {"HTTPStatusCode": status}}
            raise translate_boto_error(ClientError(answer, "PutObject"))
        await upload(self, path, data, **condition)

    monkeypatch.setattr(type(s3.fs), "_pipe_file", pipe_file)
    for step in (1, 2):
        save_filled(f"{s3.url}/a", step)
    assert (read_filled(f"{s3.url}/a"), len(s3.fs.find(s3.url)), len(refused)) == (2, 2, 2)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_save_in_the_handler_of_another_timeout_is_no_outage(s3):
    try:
        raise TimeoutError
    except TimeoutError:
        save_filled(f"{s3.url}/a", 1)
    assert read_filled(f"{s3.url}/a") == 1


def test_a_server_that_stops_once_the_weights_have_arrived_does_not_matter(s3):
    class StopsTheServer:
        state_dict = dict

        def load_state_dict(self, state):
            s3.stop()

    with engine_named("single") as engine:
        saved, loaded = nn.Linear(300, 300), nn.Linear(300, 300)
        engine.save(f"{s3.url}/a", model=saved, other=StopsTheServer())
        engine.load(f"{s3.url}/a", model=loaded, other=StopsTheServer())
    assert_equal(loaded.state_dict(), saved.state_dict())


def test_without_room_for_downloads_they_are_made_twice(s3, monkeypatch):
    with engine_named("single") as engine:
        saved, loaded = nn.Linear(300, 300), nn.Linear(300, 300)
        engine.save(f"{s3.url}/a", model=saved)
        full = shutil.disk_usage(".")._replace(free=0)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
        s3.start()
        engine.load(f"{s3.url}/a", model=loaded)
    assert_equal(loaded.state_dict(), saved.state_dict())
    assert s3.downloaded > 2 * saved.weight.nbytes


@pytest.mark.parametrize("name", ["step-1", "step-2"], ids=["over", "beside"])
@pytest.mark.parametrize("request_with", [b"step-1%2F", b"step-1/shardwise.jsonl", b"rank0.bin HTTP"])
def test_a_reader_whose_checkpoint_a_running_job_replaces_gets_the_new_one(s3, name, request_with):
    def save(name, step):
        engine.save(f"{s3.url}/run/{name}", keep_last=1, step=step, weights={"a": torch.full([5], step)})

    with engine_named("single") as engine:
        save("step-1", 1)
        s3.when(lambda sent: request_with in sent, lambda: save(name, 2))
        assert read_filled(f"{s3.url}/run") == 2


def test_urls_as_people_write_them_name_the_same_place(s3):
    s3.fs.pipe_file(f"{s3.url}/my run [ü]/", b"")  # a web console's folder
    folder = f"{s3.url}/my run [ü]"
    for step, url in enumerate(
        [f"{folder}/step-1", f"{folder}//step-2/", f"{folder.replace('s3', 'S3', 1)}/step-3"], 1
    ):
        save_filled(url, step, folder, keep_last=1)
        assert latest(f"{folder}/") == f"{folder}/step-{step}"
    assert len(s3.fs.find(s3.url)) == 3
    s3.fs.pipe_file(f"{folder}/step-3/notes.txt", b"mine")
    remove(f"{folder}/step-3")
    assert not is_checkpoint(f"{folder}/step-3")
    assert s3.fs.cat_file(f"{folder}/step-3/notes.txt") == b"mine"
    s3.fs.rm_file(f"{folder}/step-3/notes.txt")
    remove(folder)
    assert not s3.fs.ls(s3.url)
    for url in (s3.url, f"{s3.url}/top"):
        save_filled(url, 4, keep_last=1)
        assert read_filled(url) == 4


def test_a_mistyped_bucket_is_not_created_and_an_object_in_the_way_stays(s3):
    assert "bucket does not exist" in refusal(save_filled, f"{s3.url}x/run", 1)
    assert not s3.fs.exists(f"{s3.url}x")
    s3.fs.pipe_file(f"{s3.url}/notes", b"mine")
    assert "is a file" in refusal(save_filled, f"{s3.url}/notes", 1)


def test_a_model_folder_in_a_store_is_refused_with_the_remedy(s3):
    s3.fs.pipe_file(f"{s3.url}/model/config.json", b"{}")
    assert "Download it first" in refusal(read_filled, f"{s3.url}/model")


def test_a_url_that_cannot_work_is_refused_with_its_cause(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    driver = {"class": "absentfs.FileSystem", "err": "Install absentfs to use it"}
    monkeypatch.setitem(known_implementations, "absent", driver)
    for url, named in [
        ("absent://bucket/run", "Install absentfs"),
        ("s4://bucket/run", "Protocol not known: s4"),
        ("memory://", "names no bucket"),
        ("simplecache::memory://run", "chains file systems"),
        (pathlib.Path("memory://run"), "Pass it as a string"),
    ]:
        for call in (lambda url: save_filled(url, 1), read_filled, latest, lambda url: export(url, "a.pt")):
            assert named in refusal(call, url, raises=ConfigError)
    assert not list(tmp_path.iterdir())


def test_a_store_that_the_ranks_do_not_share_is_refused(ranks):
    for message in ranks(2).run(refusal, train_and_save, "ddp", "memory://unshared"):
        assert "All ranks must share the folder's file system or store" in message


@pytest.mark.scripts
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("shape", [(48, 1024, 1024), (1, 48 * 1024, 1024)], ids=["rows", "one-row"])
def test_memory_is_a_few_pieces_however_large_the_tensor(ranks, s3, shape):
    url = s3.url

    def script():
        with engine_named("single") as engine:
            engine.save(f"{url}/small", model=nn.Linear(1, 1))  # the driver's own imports
            model = nn.ParameterList([torch.ones(shape[0], shape[2], shape[1]).mT])
            saving = peak_growth(lambda: engine.save(f"{url}/large", model=model))
            model[0].detach().zero_()
            loading = peak_growth(lambda: engine.load(f"{url}/large", model=model))
            assert model[0].min() == 1
            return saving, loading

    growths = on_ranks(ranks(1), s3, script)[0]
    assert max(growths) < 64 * 2**20  # of 192 MiB
