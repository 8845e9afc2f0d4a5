"""A sweep is imported in bulk, and comes back as it went in."""

from dataclasses import replace

import optuna
import pytest
from sqlalchemy import Engine, event

from autotune.analysis.sweeps import import_sweep, rows_of
from autotune.store.store import Store
from autotune.store.sweep_file import Row, Sweep, format_sweep, read_sweep

MACHINE = {"machine": "m"}


def sweep_of(rows):
    settings = [{"gpu_cap_w": 400 - 50 * (n % 3), "cpu_governor": "ondemand"} for n in range(rows)]
    return Sweep("s", [Row("a", "a", n % 3 == 0, each, 1 + n, 300) for n, each in enumerate(settings)])


def test_the_number_of_statements_does_not_grow_with_the_rows(store):
    statements, counts = [], []
    event.listen(Engine, "before_execute", listener := lambda *_: statements.append(None), named=False)
    try:
        for rows in (3, 300):
            import_sweep(sweep_of(rows), {"machine": str(rows)}, store)
            counts.append(len(statements))
    finally:
        event.remove(Engine, "before_execute", listener)
    assert 0 < counts[0] == counts[1] - counts[0]


@pytest.mark.parametrize("url", ["studies.db", "studies.journal"])
def test_batches_make_one_plain_optuna_study_and_an_interrupted_import_goes_on(url, monkeypatch):
    monkeypatch.setattr("autotune.store.store._BATCH", 4)
    store, counted = Store(url), iter(range(6))
    with pytest.raises(RuntimeError):
        import_sweep(sweep_of(10), MACHINE, store, lambda: next(counted))
    ((name, added),) = import_sweep(sweep_of(10), MACHINE, store).items()
    assert added == 6
    journal = optuna.storages.journal.JournalFileBackend
    storage = store.url if url.endswith(".db") else optuna.storages.JournalStorage(journal(url))
    trials = optuna.load_study(study_name=name, storage=storage).trials
    assert [each.number for each in trials] == list(range(10))
    assert [each.params for each in trials] == [each.start | each.setting for each in store.trials(name)]
    assert [each.value for each in trials] == pytest.approx([each.measured.time_s / 5.5 for each in store.trials(name)])
    store.delete(name)
    assert optuna.get_all_study_names(storage) == []


def test_the_parts_of_the_energy_come_back(store, tmp_path):
    first, second, third = sweep_of(3).rows
    rows = [
        replace(first, energy_gpu_j=200, energy_cpu_j=100),
        replace(second, energy_gpu_j=150, energy_cpu_j=90),
        third,
    ]
    (tmp_path / "s.csv").write_text(format_sweep(rows))
    import_sweep(read_sweep(tmp_path / "s.csv"), MACHINE, store)
    assert rows_of(store.studies(), store) == rows
