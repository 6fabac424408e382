"""Only a process with the job's secret joins it, whatever a stranger reads from the store or writes to it."""

import ctypes
import json
import os
import random
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import fng
from fng import _proof, _secret
from seats import on_threads, over, run_ranks

JUNK = [b"", b"\xff\x00", b"null", b"7", b"[[]]", b'{"key": 1}', b"[" * 100_000, b"9" * 5000]


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    return tmp_path / "settings/fng/secret"


class WatchedStore(fng.MemoryStore):
    """`change` gets each key and value, and returns what is stored."""

    def __init__(self, change=lambda key, value: value):
        super().__init__()
        self.entries, self.change = {}, change

    def set(self, key, value):
        self.entries[key] = value
        super().set(key, self.change(key, value))


def greet(seat, host=None, timeout=30):
    """The peers' transports, or the error."""
    try:
        with fng.Grid(seat, 64, fng.GridOptions(host=host, step_timeout=timeout)) as grid:
            return grid.transports
    except fng.SetupError as error:
        return str(error)


def job(store, hosts="ab"):
    seats = [fng.Rendezvous(store, rank, len(hosts)) for rank in range(len(hosts))]
    with ThreadPoolExecutor(len(hosts)) as pool:
        return list(pool.map(greet, seats, hosts))


CONNECTED = [("local", "tcp"), ("tcp", "local")]


@pytest.mark.quick
def test_ranks_on_several_hosts_make_one_private_file_between_them(file):
    assert all(isinstance(each, tuple) for each in job(fng.MemoryStore(), "abcd"))
    assert os.listdir(file.parent) == ["secret"]
    assert [stat.S_IMODE(each.stat().st_mode) for each in (file, file.parent)] == [0o600, 0o700]
    text = file.read_text()
    assert len(text) > 64
    assert job(fng.MemoryStore()) == CONNECTED
    assert file.read_text() == text


def test_of_ranks_that_make_the_file_at_once_all_read_the_same(monkeypatch):
    together, link = threading.Barrier(4), os.link
    monkeypatch.setattr(os, "link", lambda *paths: (together.wait(60), link(*paths)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(_secret.job_secret, range(4)))) == 1


def test_only_ranks_on_several_hosts_need_a_home(monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/proc/nowhere")
    assert job(fng.MemoryStore(), "aa") == [("local", "shm"), ("shm", "local")]
    for message in job(fng.MemoryStore()):
        assert "has no secret" in message and "/proc/nowhere/fng/secret" in message and "Set FNG_SECRET" in message


@pytest.mark.parametrize("form", ["{}", "{}\n", "{}\r\n", "\ufeff{}\r\n", " \t{} \n\n"])
def test_a_secret_is_the_same_however_it_was_saved_or_typed(file, monkeypatch, form):
    file.parent.mkdir(parents=True)
    file.touch(0o600)
    file.write_bytes(form.format("open se\u0301same").encode())
    from_file = _secret.job_secret(0)
    monkeypatch.setenv("FNG_SECRET", form.format("open sésame"))
    assert from_file == _secret.job_secret(0) == "open sésame".encode()


@pytest.mark.parametrize(
    ("data", "mode", "reason"),
    [(b"hunter2", 0o644, "chmod 600"), (b" \n", 0o600, "is empty"), ("hunter2".encode("utf-16"), 0o600, "not UTF-8")],
)
def test_a_file_that_holds_no_secret_is_refused(file, data, mode, reason):
    file.parent.mkdir(parents=True)
    file.write_bytes(data)
    file.chmod(mode)
    for message in job(fng.MemoryStore()):
        assert reason in message and str(file) in message and "hunter" not in message


def join_with(rank, open_grid, secrets, hosts, folder):
    os.environ["XDG_CONFIG_HOME"] = str(folder / f"home{rank}")
    if secrets[rank]:
        os.environ["FNG_SECRET"] = secrets[rank]
    try:
        open_grid(host=hosts[rank]).close()
    except fng.SetupError as error:
        return str(error)


@pytest.mark.parametrize(
    ("secrets", "hosts"),
    [
        (["hunter2", "hunter2", "hunter3"], "abc"),
        (["hunter2", "hunter2", None], "abc"),
        (["hunter2", "hunter2", None], "aaa"),
        ([None, None], "ab"),
    ],
    ids=["wrong", "missing", "missing on one host", "homes apart"],
)
def test_secrets_that_differ_fail_all_ranks_before_any_says_where_it_is(tmp_path, secrets, hosts):
    (store := tmp_path / "store").mkdir()
    for message in over("auto", store, len(hosts), join_with, secrets, hosts, tmp_path):
        assert f"Rank {len(hosts) - 1} does not have the secret that rank 0 has" in message
        assert "Set FNG_SECRET to the same" in message and "hunter" not in message
    assert not any("card" in each.name or b"hunter" in each.read_bytes() for each in store.iterdir())


def test_a_stranger_who_claims_to_share_the_host_needs_the_secret(monkeypatch):
    """It says all that a neighbour would, and points at a real rank's badge."""
    monkeypatch.setenv("XDG_CONFIG_HOME", "/proc/nowhere")
    start, shows_badge, local = _proof.Proof.__init__, _proof._shows_badge, threading.local()

    def lie(proof, rank, *rest):
        start(proof, rank, *rest)
        local.rank = rank
        if rank == 1:
            proof.hello["fd"] = neighbour.hello["fd"]

    with closing(_proof.Proof(1, 2, None)) as neighbour:
        monkeypatch.setattr(_proof.Proof, "__init__", lie)
        monkeypatch.setattr(_proof, "_shows_badge", lambda *given: local.rank == 1 or shows_badge(*given))
        assert all("has no secret" in message for message in on_threads(2, greet))


def believed_badges(rank, folder):
    """This user's own, another user's, and a plain file that a mount shows under a badge's name."""
    os.seteuid(65534)
    theirs = _proof.Proof(1, 2, None).hello
    os.seteuid(0)
    ours = _proof.Proof(0, 2, None).hello
    libc, new_mounts, all_private, detach = ctypes.CDLL(None), 0x20000, 0x44000, 2
    assert not (libc.unshare(new_mounts) or libc.mount(None, b"/", None, all_private, None))
    assert not libc.mount(b"tmpfs", bytes(folder), b"tmpfs", 0, None)
    forged = os.open(folder / os.readlink(f"/proc/self/fd/{ours['fd']}")[1:], os.O_CREAT)
    assert not libc.umount2(bytes(folder), detach)
    assert os.readlink(f"/proc/self/fd/{forged}") == os.readlink(f"/proc/self/fd/{ours['fd']}")
    return [_proof._shows_badge(hello, ours["fd"]) for hello in (ours, theirs, ours | {"fd": forged})]


@pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user needs root")
def test_another_user_of_the_host_is_a_stranger_even_to_root(tmp_path):
    assert run_ranks(1, believed_badges, tmp_path) == [[True, False, False]]


def test_a_reader_of_the_store_learns_no_secret_address_or_key(file, monkeypatch):
    cards, swap = [], fng._rendezvous.Meeting.swap
    monkeypatch.setattr(
        fng._rendezvous.Meeting, "swap", lambda *given: (cards.extend(given[2].values()), swap(*given))[1]
    )
    store = WatchedStore()
    assert job(store, ["first-host", "second-host"]) == CONNECTED
    key, doors = json.loads(max(cards))
    everything = b" ".join([*map(str.encode, store.entries), *store.entries.values()])
    for text in file.read_text().strip(), key, doors[0][0], "first-host", "memfd", "heap_bytes":
        assert text.encode() not in everything and text.encode().hex().encode() not in everything


@pytest.mark.parametrize("hosts", ["ab", "aa"])
@pytest.mark.parametrize("replayed", [0, 1])
def test_what_a_rank_of_an_earlier_job_stored_proves_nothing(hosts, replayed):
    """The stranger copies each entry to wherever the live rank looks for its like."""
    earlier = WatchedStore()
    assert all(isinstance(each, tuple) for each in job(earlier, hosts))

    class Replay(fng.MemoryStore):
        def get(self, key):
            topic = key.split("/")[-2:]
            if topic[1] == str(replayed):
                return next(value for old, value in earlier.entries.items() if old.split("/")[-2:] == topic)
            return super().get(key)

    message = greet(fng.Rendezvous(Replay(), 1 - replayed, 2), hosts[1 - replayed])
    assert f"Rank {replayed} does not have the secret" in message


@pytest.mark.parametrize("junk", JUNK, ids=range(len(JUNK)))
def test_junk_that_lies_in_the_store_beforehand_is_passed_over(junk):
    job(earlier := WatchedStore(), "aa")
    store = fng.MemoryStore()
    for key in *earlier.entries, "fng/0/failed", "fng/0/absent":
        store.set(key, junk)
    assert job(store, "aa") == [("local", "shm"), ("shm", "local")]


@pytest.mark.parametrize("topic", ["settings", "card", "tcp/cards", "linked"])
def test_a_sealed_entry_that_is_changed_is_an_error(topic):
    store = WatchedStore(lambda key, value: value[:-1] + bytes([value[-1] ^ 1]) if f"/{topic}/" in key else value)
    assert all("was changed in the job's store" in message for message in job(store))


@pytest.mark.heartbeats
@pytest.mark.parametrize("topic", ["hello", "near", "proof", "key for 1"])
def test_junk_in_place_of_a_proof_ends_in_an_error(topic):
    store = WatchedStore(lambda key, value: random.Random(topic).choice(JUNK) if f"/{topic}/" in key else value)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda rank: greet(fng.Rendezvous(store, rank, 2), timeout=1), range(2)))
    assert all("did not join within 1 s" in message for message in results)


def test_a_public_key_that_is_no_key_is_refused():
    def zero(key, value):
        return json.dumps(json.loads(value) | {"key": "00" * 32}).encode() if key.endswith("hello/1") else value

    assert all("Rank 1 does not have the secret" in message for message in job(WatchedStore(zero)))


def test_a_job_that_has_connected_once_heeds_no_stranger():
    store = WatchedStore()
    seats = [fng.Rendezvous(store, rank, 2) for rank in range(2)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(greet, seats, "ab")) == CONNECTED
        for key in *store.entries, "fng/0/failed":
            for name in key, key.replace("fng/0/", "fng/1/"):
                store.set(name, b'"Stop."' if "failed" in key else b"true")
        assert list(pool.map(greet, seats, "ab")) == CONNECTED
