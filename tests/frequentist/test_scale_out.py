"""Executors and resumed runs give the serial result."""

import os
import sqlite3
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from multiprocessing import get_context

import numpy as np
import pytest
from physics_models import LINE, counting, gaussian, imported, line_data, patch_set

import flatfit
import flatppl
from flatfit.frequentist.toys import ToyJob

TOYS = {"truth": {"mu": 1.0, "b": 50.0}, "n": 9000, "seed": 2}
PATCHES = patch_set({(1, 1): 0.5, (2, 1): 3.0, (1, 2): 1.0})


def everything(**options):
    toys = flatfit.toys(counting(), **TOYS, **options)
    many = flatfit.fit_many(flatppl.flatppl(LINE), datasets=[line_data(9, seed) for seed in range(5)], **options)
    return {
        "toys": [toys.values["mu"], toys.errors["b"], toys.logdensity, toys.flags["at_bound"]],
        "many": many.values["a"],
        "scan": [[test.cls, *test.expected] for test in flatfit.scan(*PATCHES, **options).values()],
        "impacts": list(flatfit.fit(imported()).impacts(**options).values()),
        "test": flatfit.hypotest(gaussian(0.3), poi="mu", toys=300, **options).signal_toys,
    }


@pytest.fixture(scope="module")
def serial():
    return everything()


def require_equal(found, serial):
    for name, numbers in serial.items():
        np.testing.assert_allclose(found[name], numbers, rtol=1e-10, atol=1e-12, err_msg=name)


@pytest.mark.parametrize("make", [lambda: ThreadPoolExecutor(3), lambda: ProcessPoolExecutor(2, get_context("spawn"))])
def test_executors(serial, make):
    with make() as executor:
        require_equal(everything(executor=executor), serial)


def test_dask_also_when_a_worker_dies(serial):
    distributed = pytest.importorskip("distributed")

    class DiesMidway(distributed.WorkerPlugin):
        """Ends its own process as its second task begins."""

        def setup(self, worker):
            self.is_doomed, self.begun = worker.address == doomed, 0

        def transition(self, key, start, finish, **details):
            self.begun += finish == "executing"
            if self.is_doomed and self.begun == 2:
                os._exit(1)

    local = {"host": "127.0.0.1", "dashboard_address": None, "worker_dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        require_equal(everything(executor=client), serial)
        doomed = min(client.nthreads())
        client.register_plugin(DiesMidway())
        toys = flatfit.toys(counting(), **{**TOYS, "n": 20_000}, executor=client)
        assert doomed not in client.nthreads()
    np.testing.assert_allclose(toys.values["mu"][: TOYS["n"]], serial["toys"][0], rtol=1e-10, atol=1e-12)
    assert toys.ok.all()


@pytest.fixture
def pieces(monkeypatch):
    """The pieces that are computed. The one numbered `pieces.stop_at` is interrupted."""

    class Pieces(list):
        stop_at = None

    done, compute = Pieces(), ToyJob.__call__

    def counted(job, piece):
        if len(done) == done.stop_at:
            raise KeyboardInterrupt
        done.append(piece)
        return compute(job, piece)

    monkeypatch.setattr(ToyJob, "__call__", counted)
    return done


def test_an_interrupted_run_loses_no_finished_work(serial, pieces, tmp_path):
    pieces.stop_at = 3
    with pytest.raises(KeyboardInterrupt):
        flatfit.toys(counting(), **TOYS, resume=tmp_path)
    pieces.stop_at = None
    resumed = flatfit.toys(counting(), **TOYS, resume=tmp_path)
    assert len(pieces) == len(set(pieces)) == 5
    np.testing.assert_allclose(resumed.values["mu"], serial["toys"][0], rtol=1e-10, atol=1e-12)
    assert flatfit.toys(counting(), **TOYS, resume=tmp_path).to_json() == resumed.to_json() and len(pieces) == 5


def test_scans_and_impacts_resume(tmp_path):
    first = flatfit.scan(*PATCHES, patches=["m_2_1"], resume=tmp_path / "scan")
    assert flatfit.scan(*PATCHES, resume=tmp_path / "scan")["m_2_1"].to_json() == first["m_2_1"].to_json()
    with pytest.raises(flatfit.InputError, match="belongs to a run with another"):
        flatfit.scan(*patch_set({(1, 1): 0.5, (2, 1): 2.0}), resume=tmp_path / "scan")
    once, again = (dict(flatfit.fit(imported()).impacts(resume=tmp_path / "impacts")) for _ in range(2))
    assert once == again


@pytest.mark.parametrize(
    ("module", "change"),
    [
        (counting(), {"seed": 3}),
        (counting(), {"truth": {"mu": 2.0, "b": 50.0}}),
        (counting(), {"fixed": {"b": 50.0}}),
        (counting(11.0), {}),
        (counting().set(b_seen=1.0), {}),
    ],
)
def test_the_store_of_another_run_is_refused(tmp_path, module, change):
    options = {**TOYS, "n": 3, "resume": tmp_path / "run"}
    flatfit.toys(counting(), **options)
    with pytest.raises(flatfit.InputError, match="belongs to a run with another"):
        flatfit.toys(module, **{**options, **change})


def test_another_workspace_is_another_run(tmp_path):
    flatfit.toys(imported(), n=2, resume=tmp_path)
    with pytest.raises(flatfit.InputError, match="belongs to a run with another"):
        flatfit.toys(imported(1.1), n=2, resume=tmp_path)


def test_other_data_sets_are_another_run(tmp_path):
    flatfit.fit_many(flatppl.flatppl(LINE), datasets=[line_data(9, 0)], resume=tmp_path)
    with pytest.raises(flatfit.InputError, match="belongs to a run with another"):
        flatfit.fit_many(flatppl.flatppl(LINE), datasets=[line_data(9, 1)], resume=tmp_path)


def test_other_files_are_left_alone(tmp_path):
    options, text, newer = {**TOYS, "n": 3}, tmp_path / "notes.txt", tmp_path / "newer"
    text.write_text("these are my notes, and no run")
    with pytest.raises(flatfit.InputError, match="cannot use"):
        flatfit.toys(counting(), **options, resume=text)
    assert text.read_text() == "these are my notes, and no run"
    flatfit.toys(counting(), **options, resume=newer)
    with closing(sqlite3.connect(newer)) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(flatfit.InputError, match="format version 99"):
        flatfit.toys(counting(), **options, resume=newer)
