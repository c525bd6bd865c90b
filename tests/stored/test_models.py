import dataclasses
import errno
import os
from pathlib import Path

import pytest

import kolmoverify as kv
from kolmoverify.learning import storage


@pytest.fixture
def solution():
    return kv.load(Path(__file__).with_name("model-1.safetensors"))


def altered(record):
    """A record in which no field has its default, so that a field that is not stored shows."""

    def other(value):
        if dataclasses.is_dataclass(value):
            return altered(value)
        if isinstance(value, str):
            return value + "?"
        return value + 1 if isinstance(value, int | float) else value

    names = [field.name for field in dataclasses.fields(record)]
    return dataclasses.replace(record, **{name: other(getattr(record, name)) for name in names})


def test_every_field_is_stored(solution, tmp_path):
    solution.error, solution.record = altered(solution.error), altered(solution.record)
    solution.save(tmp_path / "model")
    loaded = kv.load(tmp_path / "model")
    assert (loaded.error, loaded.record) == (solution.error, solution.record)
    assert loaded([[3.0]]) == solution([[3.0]])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-10], "cut short"),
        (lambda data: b"x,y\n1,2\n", "not a kolmoverify model"),
        (lambda data: data.replace(b"kolmoverify-model", b"someothertool-foo"), "its format is"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"9"'), "upgrade"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"1"'), "checksum"),
        (lambda data: data.replace(b'"checksum"', b'"checksun"'), "checksum"),
        (lambda data: data.replace(b"3.87137", b"3.97137"), "checksum"),
        (lambda data: data.replace(b'"F32"', b'"I32"'), "checksum"),
        (lambda data: data[:-1024] + bytes(1024), "checksum"),
    ],
)
def test_a_bad_model_file_is_refused(solution, tmp_path, damage, message):
    solution.save(path := tmp_path / "model")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(kv.InputError, match=message):
        kv.load(path)


def test_no_flipped_bit_goes_unnoticed(solution, tmp_path):
    solution.save(path := tmp_path / "model")
    whole = path.read_bytes()
    for place in range(0, len(whole), 41):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(kv.InputError):
            kv.load(path)


def test_sizes_in_a_header_are_checked_before_they_are_allocated(solution, tmp_path):
    solution.save(path := tmp_path / "model")
    header, tensors = storage.read(path, "model")
    header["networks"][0]["widths"] = [1, 10**6, 10**6]
    path.write_bytes(storage.encode("model", header, tensors))
    with pytest.raises(kv.InputError, match="damaged"):
        kv.load(path)


def test_a_file_that_appears_while_saving_is_kept(solution, tmp_path, monkeypatch):
    path = tmp_path / "model"
    monkeypatch.setattr(os, "fsync", lambda _: path.write_text("another run's model"))
    with pytest.raises(kv.InputError, match="overwrite=True"):
        solution.save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("another run's model", [path])


def test_a_full_disk_leaves_the_old_model_whole(solution, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (path := tmp_path / "model").write_text("the old model")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(kv.InputError, match="model could not be written: No space"):
        solution.save(path, overwrite=True)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("the old model", [path])


def test_overwriting_keeps_links_and_permissions_and_spares_a_pipe(solution, tmp_path):
    (tmp_path / "private").touch(0o600)
    (tmp_path / "link").symlink_to("private")
    solution.save(tmp_path / "link", overwrite=True)
    assert kv.load(tmp_path / "private").record == solution.record
    assert (tmp_path / "private").stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(kv.InputError, match="name a file"):
        solution.save(tmp_path / "pipe", overwrite=True)
