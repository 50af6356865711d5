"""Word vectors are read however they are packed, and any other format is named."""

import bz2
import gzip
import lzma
import pickle
import shutil

import numpy as np
import pytest
import torch

from debias_nli.data.vectors import read_vectors
from debias_nli.messages import InputError

TEXT = "2 2\ncafé 1.5 0\ndog 0 -3\n".encode()
BINARY = b"2 2\ncat " + np.float32([0.31, -0.7]).tobytes() + b"\ndog " + np.float32([1.1, 0.2]).tobytes()


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress, "zip", "gztar"])
def test_packed_vectors_are_read(tmp_path, pack):
    (tmp_path / "in").mkdir()
    (path := tmp_path / "in/words.vec").write_bytes(pack(TEXT) if callable(pack) else TEXT)
    vectors = read_vectors(
        path if callable(pack) else shutil.make_archive(tmp_path / "out", pack, path.parent), {"dog"}
    )
    assert vectors.itos == ["café", "dog"] and vectors.vectors.tolist() == [[1.5, 0], [0, -3]]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda file: file.write(BINARY), "word2vec's binary format"),
        (lambda file: file.write(gzip.compress(BINARY)), "word2vec's binary format"),
        (lambda file: file.write(np.int32([793712314, 12, 300]).tobytes()), "fastText"),
        (lambda file: np.save(file, np.eye(2)), "NumPy"),
        (lambda file: pickle.dump({"dog": [0, 3]}, file), "pickle"),
        (lambda file: torch.save(torch.eye(2), file), "PyTorch"),
        (lambda file: file.write(gzip.compress(TEXT)[:-12]), "damaged or cut short"),
        (lambda file: file.write(b"3 2\na 1 0\nb 1 0\nc 1\n"), "Line 4 of"),
    ],
)
def test_other_formats_are_named(tmp_path, write, message):
    with (path := tmp_path / "words.bin").open("wb") as file:
        write(file)
    with pytest.raises(InputError, match=message):
        read_vectors(path, {"dog"})
