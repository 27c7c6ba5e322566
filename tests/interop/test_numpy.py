"""numpy reads the files that we write, and we read the files that it writes."""

import os
import subprocess
import zipfile

import ml_dtypes
import numpy as np
import pytest
from harness import BIG_ELEMENTS, convert, write_big_safetensors
from safetensors.numpy import load_file, save_file

# Those that safetensors has too, which is the witness that is not ours.
TYPES = ["?", "u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8", "c8"]
LETTERS = list("abc09._/- 'é日")


def random_array(rng):
    """Any bits, any rank from 0, and now and then no elements."""
    dtype = np.dtype(rng.choice(TYPES))
    shape = rng.choice([0, 1, 2, 3, 5, 8, 17], rng.integers(5), p=[0.04] + [0.16] * 6)
    data = rng.integers(2 if dtype.kind == "b" else 256, size=shape.prod() * dtype.itemsize, dtype="u1")
    return data.view(dtype).reshape(shape)


def random_arrays(rng):
    return {f"{n}{''.join(rng.choice(LETTERS, rng.integers(9)))}": random_array(rng) for n in range(40)}


def stored_any_way(rng, array):
    if rng.integers(2):
        array = array.byteswap().view(array.dtype.newbyteorder())
    return np.array(array, order=rng.choice(["C", "F"]))


def described(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_we_read_numpys_archives(tmp_path, save, seed):
    rng = np.random.default_rng(seed)
    arrays = random_arrays(rng)
    save(tmp_path / "in.npz", **{name: stored_any_way(rng, array) for name, array in arrays.items()})
    assert described(load_file(convert(tmp_path / "in.npz", tmp_path / "out.safetensors"))) == described(
        arrays
    )


@pytest.mark.parametrize("seed", range(8))
def test_numpy_reads_our_archives(tmp_path, seed):
    arrays = random_arrays(np.random.default_rng(seed))
    save_file(arrays, tmp_path / "in.safetensors")
    with np.load(convert(tmp_path / "in.safetensors", tmp_path / "out.npz")) as ours:
        assert described(ours) == described(arrays)
    assert zipfile.ZipFile(tmp_path / "out.npz").testzip() is None


@pytest.mark.parametrize("seed", range(16))
def test_a_lone_array_goes_both_ways(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array = random_array(rng)
    np.save(tmp_path / "in.npy", stored_any_way(rng, array))
    assert described({"": np.load(convert(tmp_path / "in.npy", tmp_path / "out.npy"))}) == described(
        {"": array}
    )


def test_bf16_is_stored_as_jax_stores_it(tmp_path):
    values = np.array([[1.0, -2.5, 0.15625]], "f4")
    np.savez(tmp_path / "in.npz", w=values.astype(ml_dtypes.bfloat16))
    wide = convert(tmp_path / "in.npz", tmp_path / "wide.npz", "--dtype", "f32")
    assert described(np.load(wide)) == described({"w": values})
    narrow = np.load(convert(wide, tmp_path / "narrow.npz", "--dtype", "bf16"))["w"]
    assert np.array_equal(narrow.view(ml_dtypes.bfloat16).astype("f4"), values)


def test_an_object_array_is_refused_and_can_be_left_out(tmp_path):
    np.savez(tmp_path / "in.npz", w=np.ones(2), config=np.array([{"layers": 2}]))
    command = [os.environ["TENSORFERRY"], "convert", tmp_path / "in.npz", tmp_path / "out.npz"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 2 and "config" in done.stderr and "never unpickled" in done.stderr
    assert list(np.load(convert(tmp_path / "in.npz", tmp_path / "out.npz", "--exclude", "config"))) == ["w"]


def test_more_entries_than_a_plain_zip_can_count(tmp_path):
    np.savez(tmp_path / "in.npz", **{f"w{n}": np.int32(n) for n in range(2**16 + 1)})
    with np.load(convert(tmp_path / "in.npz", tmp_path / "out.npz")) as ours:
        assert len(ours) == 2**16 + 1 and ours["w65536"] == 2**16


def test_an_archive_over_4_gib(tmp_path):
    big = convert(write_big_safetensors(tmp_path / "big.safetensors"), tmp_path / "big.npz")
    try:
        with np.load(big) as ours:
            assert ours["last"].tolist() == [7, 8]
            assert ours.zip.getinfo("big.npy").file_size > 4 * BIG_ELEMENTS
        assert np.load(convert(big, tmp_path / "last.npy", "--include", "last")).tolist() == [7, 8]
    finally:
        big.unlink()
