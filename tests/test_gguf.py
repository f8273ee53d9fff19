import struct
import tracemalloc
from operator import methodcaller

import gguf
import numpy as np
import pytest
from devices import BF16, assert_same_bits
from gguf_files import write_gguf
from test_rows import GOLDEN

import rowfold as rf

DENSE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
TENSORS = {
    "dense": DENSE,
    "brain": (DENSE.astype(BF16).view(np.uint8), "BF16"),
    "whole": np.int16([1, -2]),
    "token_embd.weight": (GOLDEN["Q8_0.raw"], "Q8_0"),
}


def metadata(writer):
    writer.add_token_list(["a", "ü", "", "<s>"])
    writer.add_array("scores", [0.5, -1.0])
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_bool("flag", True)
    writer.add_uint64("large", 2**63)


@pytest.fixture
def path(tmp_path):
    return write_gguf(tmp_path / "m.gguf", TENSORS, metadata)


def assert_tensors_are_right(file):
    assert_same_bits(rf.dequantize(file["token_embd.weight"]), GOLDEN["Q8_0.f32"])
    assert_same_bits(file["dense"], DENSE)
    assert_same_bits(file["brain"], DENSE.astype(BF16))


def edit(path, marker, skip, replacement):
    content = path.read_bytes()
    start = content.index(marker) + len(marker) + skip
    path.write_bytes(content[:start] + replacement + content[start + len(replacement) :])


def test_tensors_and_metadata(path):
    file = rf.open_gguf(str(path))
    assert list(file) == list(TENSORS)
    assert_tensors_are_right(file)
    assert not file["dense"].flags.writeable and not file["dense"].flags.owndata
    assert dict(file.metadata) == {
        "general.architecture": "test",
        "tokenizer.ggml.tokens": ["a", "ü", "", "<s>"],
        "scores": [0.5, -1.0],
        "nested": [[1, 2], [3]],
        "flag": True,
        "large": 2**63,
    }
    with pytest.raises(KeyError):
        file["absent"]


def test_alignment_and_version_two(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, lambda writer: writer.add_custom_alignment(256))
    edit(path, b"GGUF", 0, struct.pack("<I", 2))
    assert_tensors_are_right(rf.open_gguf(path))


def test_only_a_tensor_of_unknown_type_raises(path):
    edit(path, b"whole", 12, struct.pack("<I", 200))
    file = rf.open_gguf(path)
    assert_tensors_are_right(file)
    assert "whole" in file and file.info("whole").format == "type 200"
    with pytest.raises(ValueError, match="'whole' has the unknown type 200"):
        file["whole"]


def test_split_files_open_from_any_part(tmp_path):
    write_gguf(tmp_path / "m.gguf", TENSORS, metadata, split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    assert second.name == "m-00002-of-00002.gguf"
    for part in (first, second):
        file = rf.open_gguf(part)
        assert_tensors_are_right(file)
        assert file.metadata["flag"]
    with pytest.raises(ValueError, match="one of 2 parts"):
        rf.open_gguf(second.rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FileNotFoundError, match="part 2 of 2 is missing"):
        rf.open_gguf(first)


@pytest.mark.parametrize("alignment", [8, 256, 4096])
def test_later_parts_take_the_alignment_of_the_first(tmp_path, alignment):
    align = methodcaller("add_custom_alignment", alignment)
    write_gguf(tmp_path / "m.gguf", TENSORS, align, split_max_tensors=1)
    for part in tmp_path.iterdir():
        assert_tensors_are_right(rf.open_gguf(part))


def test_big_endian(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", TENSORS, endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(ValueError, match="byte order"):
        rf.open_gguf(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-40], "truncated"),
        (lambda content: content[:150], "truncated"),
        (lambda content: b"", "empty"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS"),
        (lambda content: b"\n<!DOCTYPE html><html></html>", "HTML"),
        (lambda content: b"PK\x03\x04" + content, "no GGUF"),
        (lambda content: content[:4] + b"\x01" + content[5:], "version 1"),
        (lambda content: content[:8] + b"\xff" * 8 + content[16:], "count of .* tensors"),
        (lambda content: content[:16] + b"\xff" * 8 + content[24:], "count of .* metadata keys"),
        (lambda content: content.replace(b"brain", b"dense"), "two tensors"),
    ],
)
def test_damage_is_named(path, damage, message):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(rf.GGUFError, match=message):
        rf.open_gguf(path)


def test_mutated_files_give_only_clear_errors(path, random):
    original, opened = np.frombuffer(path.read_bytes(), np.uint8), 0
    header = original.size - GOLDEN["Q8_0.raw"].size - 192
    tracemalloc.start()
    for trial in range(3000):
        content = original.copy()
        for place in random.integers(header, size=random.integers(1, 4)):
            content[place : place + random.choice([1, 1, 4, 8])] = random.choice(
                [0, 1, 9, 255, random.integers(256)]
            )
        mutant = path.with_name(f"{trial}.gguf")
        mutant.write_bytes(content.tobytes())
        try:
            file = rf.open_gguf(mutant)
            dict(file.metadata)
            for tensor in file.values():
                assert tensor.nbytes <= original.size
            opened += 1
        except rf.GGUFError:
            pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 100 < opened < 2900 and peak < 20e6
