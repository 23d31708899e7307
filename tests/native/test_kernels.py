"""The kernels compile for each GPU generation, and give the CPU reference's bytes."""

import re

import numpy as np
import pytest
import torch

from tests.native import reference
from tests.native.kernels import NAMES, Kernels, compile_for
from tests.native.reference import BATCH_JOBS, CHUNKS, JOB, ROW_BYTES, SURVEY, VALUES, chunk_of

GUARD = 4096


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_100"])
def test_the_kernels_compile_without_warnings_or_local_memory(architecture):
    code, log = compile_for(architecture)
    assert code.startswith(b"\x7fELF")
    assert all(name.encode() in code for name in NAMES)
    assert "warning" not in log.lower(), log
    # A launch that needs local memory can fail on a full GPU.
    assert re.findall(r"(\d+) bytes stack frame", log) == ["0"] * len(NAMES), log


@pytest.mark.fake
def test_the_core_compiles_the_source_that_it_was_built_with(run_python, tmp_path):
    """Over the fake, the core gets the real NVRTC only if its file has another name."""
    run_python(f"""
        import shutil
        from tms_integrations._native import paths
        paths.CORE = shutil.copy(paths.CORE, {str(tmp_path / "renamed.so")!r})

        from tests.support import MiB, place, weights
        from tms_integrations import torch_memory_saver as saver
        tensor = place(saver, "a", "cuda", weights(16 * MiB))
        saver.pause("a")
        assert saver.stats()["a"].last_move_bytes < 0.8 * tensor.nbytes, "nothing was packed"
        """)


@pytest.fixture(scope="module")
def key():
    return reference.make_key(1)


@pytest.fixture(scope="module")
def kernels(key):
    return Kernels(key)


@pytest.fixture(scope="module")
def chunks():
    """A full batch, with every kind of data in it."""
    kinds = list(CHUNKS)
    return [chunk_of(kinds[seed % len(kinds)], seed) for seed in range(BATCH_JOBS)]


def placed(array, where="device"):
    tensor = torch.from_numpy(array.view(np.uint8))
    return tensor.cuda() if where == "device" else tensor.pin_memory()


def batch(jobs):
    table = np.zeros(BATCH_JOBS, JOB)
    table[: len(jobs)] = jobs
    return table


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["device", "pinned"])
def test_survey_agrees_with_the_reference(kernels, key, chunks, where):
    plain = [placed(chunk) for chunk in chunks]
    entries = np.zeros(len(chunks), SURVEY)
    entries["address"] = [tensor.data_ptr() for tensor in plain]
    table = placed(entries, where)
    kernels.launch("tmsi_survey", len(chunks), np.array([table.data_ptr()], np.uint64))
    for got, chunk in zip(table.cpu().numpy().view(SURVEY), chunks, strict=True):
        expected = reference.survey(key, chunk)
        for field in ("hash", "base", "escapes", "nonzero", "wide"):
            assert np.array_equal(got[field], expected[field]), field


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["device", "pinned"])
@pytest.mark.parametrize("room", ["enough", "too little"])
def test_pack_and_unpack_agree_with_the_reference(kernels, key, chunks, where, room):
    forms = [reference.survey(key, chunk)[["base", "wide"]].item() for chunk in chunks]
    expected = [
        reference.pack(chunk, *form)
        if room == "enough"
        else reference.pack_into(
            np.empty(reference.packed_bytes(1, form[1]), np.uint8), chunk, *form
        )
        for chunk, form in zip(chunks, forms, strict=True)
    ]
    packed = [placed(np.full(len(data) + GUARD, 0xEE, np.uint8), where) for data in expected]

    def run(kernel, plain):
        rows = zip(plain, packed, forms, strict=True)
        jobs = [(a.data_ptr(), b.data_ptr(), len(b) - GUARD, *form) for a, b, form in rows]
        kernels.launch(kernel, len(jobs), batch(jobs))
        return plain

    run("tmsi_pack", [placed(chunk) for chunk in chunks])
    unpacked = run("tmsi_unpack", [placed(np.full(VALUES, 0xEEEE, np.uint16)) for _ in chunks])
    for index, data in enumerate(expected):
        got = packed[index].cpu().numpy()
        assert np.array_equal(got[:-GUARD], data), f"packed bytes of chunk {index}"
        assert (got[-GUARD:] == 0xEE).all(), f"wrote past chunk {index}"
        values = unpacked[index].cpu().numpy().view(np.uint16)
        assert np.array_equal(values, reference.unpack(data, *forms[index])), f"chunk {index}"


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 4, 31, 32, 33, 1027])
def test_copy_moves_its_rows_and_no_more(kernels, rows):
    size = rows * ROW_BYTES
    data = np.random.default_rng(rows).integers(256, size=size, dtype=np.uint8)
    source, target = placed(data, "pinned"), placed(np.full(size + GUARD, 0xEE, np.uint8))
    job = np.array([target.data_ptr(), source.data_ptr(), rows], np.uint64)
    kernels.launch("tmsi_copy", 8, job)
    got = target.cpu().numpy()
    assert np.array_equal(got[:size], data) and (got[size:] == 0xEE).all()
