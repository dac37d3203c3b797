"""Tokens in a state folder: their rules, and their file."""

import hashlib
import json
import os
import resource
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from outboard_proto import errors
from outboard_server.access import rights, token_file
from outboard_server.access.rights import OWNER, Permission, Token
from outboard_server.access.tokens import TokenBook
from servers import REPOSITORY


@pytest.fixture
def book(tmp_path):
    return TokenBook(tmp_path)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tokens.json"


def names(book):
    return [token.name for token, _ in book.entries()]


def test_a_token_lasts_as_a_hash(book, file, tmp_path):
    entry, secret = book.create(Token("Zoë 李", 2**62 + 1, 0.25, frozenset([Permission.KERNELS])))
    again = TokenBook(tmp_path)
    assert again.find(secret) == entry.token
    assert (entry.token.memory, entry.token.weight) == (2**62 + 1, 0.25)
    assert again.find(book.owner_secret) is OWNER
    digest = hashlib.sha256(secret.encode()).hexdigest()
    assert [again.find(wrong) for wrong in ("", secret[:-1], secret + "0", digest)] == [None] * 4
    assert json.loads(file.read_bytes())["tokens"][0]["sha256"] == digest
    assert not any(secret.encode() in each.read_bytes() for each in tmp_path.iterdir())
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_the_file_and_then_its_folder_are_synced(book, monkeypatch):
    synced, fsync = [], os.fsync

    def watched(descriptor):
        synced.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), names(book)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", watched)
    book.create(Token("a"))
    assert synced == [(False, []), (True, ["a"])]


@pytest.mark.parametrize(
    ("token", "cause"),
    [
        (Token(""), "1 to 64 characters, not 0"),
        (Token("x" * 65), "1 to 64 characters, not 65"),
        *((Token(name), "reserved") for name in ("owner", "Owner", "\uff4fwner")),
        *((Token(f"a{char}b"), "cannot contain") for char in "/\\\n\0\x1b\u202e\u200b\u00a0"),
        *((Token(name), "cannot start") for name in ("..", "-a", " a")),
        (Token("a "), "cannot end"),
        *((Token("a", memory=size), "memory is from 1") for size in (0, 2**63)),
        *(
            (Token("a", weight=float(weight)), "from 0.01 to 1000")
            for weight in ("0", "-1", "0.009", "1001", "nan", "inf")
        ),
    ],
)
def test_bad_tokens_are_refused(book, file, token, cause):
    with pytest.raises(errors.InvalidArgument, match=cause):
        book.create(token)
    assert not file.exists()


def test_names_that_read_alike_are_one_name(book):
    book.create(Token("Zoe\u0308"))
    assert names(book) == ["Zo\u00eb"]
    for name in ("Zo\u00eb", "ZO\u00cb", "zoe\u0308"):
        with pytest.raises(errors.AlreadyExists, match="Zo\u00eb"):
            book.create(Token(name))
    with pytest.raises(errors.NotFound, match="did you mean 'Zo\u00eb'"):
        book.revoke("zoe")
    with pytest.raises(errors.InvalidArgument, match="delete owner-token"):
        book.revoke("owner")
    assert book.revoke("zoe\u0308").name == "Zo\u00eb"


def test_permissions():
    assert rights.granted([], []) == {"variables", "share", "persist", "checkpoints"}
    assert rights.granted(["kernels"], ["share", "persist"]) == {
        "variables",
        "checkpoints",
        "kernels",
    }
    with pytest.raises(errors.InvalidArgument, match="'share' is both"):
        rights.granted(["share"], ["share"])
    with pytest.raises(errors.InvalidArgument, match="no permission 'kernel'; choose from"):
        rights.granted([], ["kernel"])


def test_the_number_of_tokens_is_limited(book, file):
    longest = [f"{n:04}" + "\U00020000" * 60 for n in range(token_file.MAX_TOKENS - 1)]
    tokens = [Token(name, digest=hashlib.sha256(name.encode()).digest()) for name in longest]
    file.write_bytes(token_file.encode(token_file.Entry(each, "") for each in tokens).encode())
    _, secret = book.create(Token("last"))
    with pytest.raises(errors.ResourceExhausted, match="limit of 1000 tokens"):
        book.create(Token("more"))
    assert book.find(secret).name == "last"


def test_books_that_share_a_folder_lose_nothing(tmp_path):
    def work(number):
        book = TokenBook(tmp_path)
        made = [book.create(Token(f"{number}.{n}"))[1] for n in range(4)]
        book.revoke(f"{number}.0")
        return book, made

    with ThreadPoolExecutor(6) as pool:
        books, secrets = zip(*pool.map(work, range(6)), strict=True)
    assert len({book.owner_secret for book in books}) == 1
    for book in books:
        alive = [[book.find(secret) is not None for secret in made] for made in secrets]
        assert alive == [[False, True, True, True]] * 6


def test_a_full_disk_changes_nothing(book, file, tmp_path):
    _, secret = book.create(Token("a"))
    before = sorted(tmp_path.iterdir()), file.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8, limits[1]))
    try:
        with pytest.raises(errors.ResourceExhausted, match=r"tokens\.json: .*no token was made"):
            book.create(Token("b"))
        with pytest.raises(errors.ResourceExhausted, match="the token still works"):
            book.revoke("a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (sorted(tmp_path.iterdir()), file.read_bytes()) == before
    assert book.find(secret).name == "a"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (None, b"", "damaged"),
        (None, b"[]", 'lacks a "version"'),
        (None, b"[" * 100_000, "damaged"),
        (None, b" " * (5 << 20), "larger than 4 MiB"),
        (None, b'{"tokens": 7, "version": 3}', "has format 3, but this Outboard reads only"),
        (b'"version": 2,', b"", 'lacks a "version"'),
        (b"]\n}", b"", "damaged .*line"),
        (b'"alice"', b'"al\xe9"', "damaged .*utf-8"),
        (b'"alice"', b'"owner"', "entry 1: .*reserved"),
        (b'"alice"', b'"BOB"', "entries 1 and 2 have the same name"),
        (b'"memory"', b'"memroy"', "memroy"),
        (b'"memory"', b'"weight"', "duplicate key weight"),
        (b'"1024"', b'"8GiB"', "memory"),
        (b'"1024"', b"-1", "memory"),
        (b"2.0", b"0", "entry 1: a token's weight"),
        (b'"share"', b'"root"', "entry 1: there is no permission 'root'"),
        (b'"sha256": "', b'"sha256": "0', "entry 1: its sha256"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_an_unusable_file_is_explained_and_left_alone(book, file, tmp_path, old, new, cause):
    _, secret = book.create(Token("alice", 1024, 2))
    book.create(Token("bob"))
    good = file.read_bytes()
    file.write_bytes(bad := good.replace(old, new) if old else new)
    for action in (
        lambda: TokenBook(tmp_path),
        lambda: book.create(Token("carol")),
        lambda: book.revoke("bob"),
        lambda: book.find(secret),
    ):
        with pytest.raises(errors.FailedPrecondition, match=cause) as caught:
            action()
        assert str(file) in str(caught.value)
    assert file.read_bytes() == bad
    assert book.find(book.owner_secret) is OWNER
    file.write_bytes(good)
    assert book.find(secret).name == "alice"


def test_a_file_saved_by_an_editor_is_read(book, file):
    _, secret = book.create(Token("alice", 1024))
    edited = file.read_text().replace('"1024"', "2048").replace("\n", "\r\n")
    file.write_bytes(edited.encode("utf-8-sig"))
    assert book.find(secret).memory == 2048


def test_an_id_outlasts_all_but_a_new_hash_by_hand(book, file):
    entry, old = book.create(Token("alice", 1024, 2))
    token, secret = book.rotate("ALICE")
    assert (book.find(old), book.find(secret)) == (None, token)
    assert (token.id, book.entries()[0].info()) == (entry.token.id, entry.info())
    file.write_text(file.read_text().replace('"alice"', '"alicia"'))
    assert book.find(secret).id == token.id
    by_hand = json.loads(file.read_text())
    by_hand["tokens"][0]["sha256"] = hashlib.sha256(b"other").hexdigest()
    file.write_text(json.dumps(by_hand))
    assert book.find("other").id != token.id


def test_format_1_is_upgraded_by_the_next_change(book, file):
    file.write_bytes(old := (REPOSITORY / "tests/sharing/format-1-tokens/tokens.json").read_bytes())
    before = book.entries()
    assert [(token.name, token.former_name) for token, _ in before] == [
        ("alice",) * 2,
        ("bob",) * 2,
    ]
    assert file.read_bytes() == old
    entry, _ = book.create(Token("carol"))
    assert json.loads(file.read_bytes())["version"] == 2
    assert book.entries() == [*before, entry]
    assert not entry.token.former_name


def test_a_folder_that_has_its_files_is_only_read(book, tmp_path):
    _, secret = book.create(Token("alice"))
    for lock in tmp_path.glob("*.lock"):
        lock.unlink()
    again = TokenBook(tmp_path)
    assert again.find(secret).name == "alice"
    assert again.find(book.owner_secret) == OWNER
    assert sorted(path.name for path in tmp_path.iterdir()) == ["owner-token", "tokens.json"]
