import os
import tempfile

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from ray_caption.storage import engine
from ray_caption.storage.threads import consumed_beside

NAME = 'x"; DROP TABLE r; --'


def stash(opened, *tables):
    return opened.stash(tables, tables[0].schema)


def test_each_key_gets_its_first_match_in_the_keys_own_order_and_tables(monkeypatch):
    monkeypatch.setattr(engine, "_BATCH_ROWS", 2)
    keys = [pa.table({NAME: pa.array(some, pa.string())}) for some in (["b", None, "A"], [], ["a", "b", "'"])]
    rows = pa.table({"uri": ["a", "b", None, "b", "'", "b"], NAME: [[1], [2], [3], [4], None, [6]]})
    with engine.open_engine() as opened:
        listed = stash(opened, *keys)
        assert [each.to_pydict() for each in opened.first_matches(listed, stash(opened, rows))] == [
            {"found": [True, False, False], NAME: [[2], None, None]},
            {"found": [], NAME: []},
            {"found": [True, True, True], NAME: [[1], [2], None]},
        ]
        assert list(listed) == keys


def test_a_join_that_is_larger_than_its_memory_spills_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(engine, "_ALLOWANCES", [(1, 16), (1, 128)])  # The first is too little for any sort.
    order = np.random.default_rng(0).permutation(400_000)
    keys = pa.table({"uri": pa.array(order).cast(pa.string())})
    rows = pa.table({"uri": keys["uri"], "number": order, "text": pa.repeat("x" * 200, len(order))}).sort_by("number")
    with engine.open_engine() as opened:
        pieces = [rows.slice(start, 10_000) for start in range(0, len(rows), 10_000)]
        for found in opened.first_matches(stash(opened, keys), stash(opened, *pieces)):
            assert np.array_equal(found["number"], order)
            assert list(tmp_path.glob("*/duckdb*"))
    assert not os.listdir(tmp_path)


def test_a_join_without_room_says_so(monkeypatch):
    monkeypatch.setattr(engine, "_ALLOWANCES", [(1, 1)])
    keys = pa.table({"uri": pa.array(range(100_000)).cast(pa.string())})
    with engine.open_engine() as opened, pytest.raises(OSError, match="TMPDIR names: Out of Memory"):
        list(opened.first_matches(stash(opened, keys), stash(opened, keys)))


@pytest.mark.parametrize("query", ["FROM read_text('{}')", "SET enable_external_access = true"])
def test_the_database_can_reach_nothing_outside(query):
    with engine.open_engine() as opened:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert opened._database.execute("SELECT current_setting(?)", [name]).fetchall() == [(False,)]
        with pytest.raises(duckdb.Error, match="configuration|external access"):
            opened._database.execute(query.format(__file__))


def test_work_in_a_thread_ends_with_the_block_and_hands_on_its_error():
    with pytest.raises(KeyboardInterrupt), consumed_beside(range(10**9), sum) as total:
        raise KeyboardInterrupt
    assert total.result() < 10**17
    with pytest.raises(ZeroDivisionError), consumed_beside((1 / 0 for _ in "a"), list):
        pass
