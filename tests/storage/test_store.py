import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from splatlabel.storage.errors import BadInput, Conflict
from splatlabel.storage.store import FolderStore, open_store, read_file


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    return open_store(tmp_path if request.param == "folder" else request.getfixturevalue("bucket") + "/a prefix/")


def test_reads_lists_and_stamps_what_was_written(store):
    store.write("a/b c/é%20.txt", b"one")
    store.write("a/d.txt", b"two")
    before = store.stamp("a/d.txt")
    store.write("a/d.txt", b"three")
    assert read_file(store.url("a/b c/é%20.txt")) == b"one"
    assert (store.children(), store.children("a"), store.children("none")) == (["a/"], ["b c/", "d.txt"], [])
    assert store.stamp("a/d.txt") != before
    assert store.stamp("a") is None
    assert pickle.loads(pickle.dumps(store)).read("a/d.txt") == b"three"
    with pytest.raises(FileNotFoundError):
        store.read("a/none")
    with pytest.raises(BadInput, match="over the limit of 4"):
        store.read("a/d.txt", max_bytes=4)


def test_swap_replaces_only_what_was_read(store):
    store.swap("key", b"first", None)
    _, tag = store.read_tagged("key")
    store.swap("key", b"second", tag)
    for key, stale in (("key", tag), ("key", None), ("absent", tag)):
        with pytest.raises(Conflict):
            store.swap(key, b"third", stale)
    assert store.read("key") == b"second"


def test_racing_swaps_in_a_folder_lose_no_update(tmp_path):
    store = FolderStore(tmp_path)
    store.write("count", b"0")

    def increment(_):
        while True:
            data, tag = store.read_tagged("count")
            try:
                return store.swap("count", str(int(data) + 1).encode(), tag)
            except Conflict:
                continue

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment, range(40)))
    assert store.read("count") == b"40"


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/x"])
def test_keys_stay_inside(store, key):
    with pytest.raises(BadInput, match="leads outside"):
        store.read(key)


def test_a_missing_bucket_is_not_a_missing_file(bucket):
    with pytest.raises(OSError, match="NoSuchBucket") as raised:
        open_store(bucket + "-not").read("key")
    assert not isinstance(raised.value, FileNotFoundError)


def test_walks_and_deletes(store):
    for key in ("a/b/c.txt", "a/.hidden", "ab/d.txt"):
        store.write(key, key.encode())
    assert store.walk("a") == {key: store.stamp(key) for key in ("a/b/c.txt", "a/.hidden")}
    assert abs(store.walk()["ab/d.txt"].changed_s - time.time()) < 60
    store.delete(["a/b/c.txt", "a/none"])
    assert (sorted(store.walk()), store.children("a"), store.walk("none")) == (["a/.hidden", "ab/d.txt"], [], {})


@pytest.mark.parametrize("address", ["s3://id:hunter2@b/x", "s3://id:hun/ter2@b/x", "https://host/x?sig=hunter2"])
def test_a_secret_in_an_address_is_refused_and_not_repeated(address):
    for attempt in (open_store, read_file):
        with pytest.raises(BadInput) as raised:
            attempt(address)
        assert "ter2" not in str(raised.value)
