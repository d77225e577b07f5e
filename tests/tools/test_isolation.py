import importlib
import os
import time
from functools import partial

from tools.harness.isolation import Cell, checked, measure_cells


def process():
    return {"process": os.getpid()}


def cell(name, measure=process, seconds=60, family=""):
    return Cell({"name": name}, measure, seconds, family)


def test_an_error_a_crash_or_a_hang_costs_one_cell_and_its_process():
    faults = [
        cell("error", partial(int, "x")),
        cell("crash", partial(os._exit, 7)),
        cell("hang", partial(time.sleep, 100), 0.5),
    ]
    rows = list(measure_cells([cell("a"), *(x for fault in faults for x in (cell("b"), fault))]))
    assert [row["status"] for row in rows[2::2]] == ["failed", "crashed", "timed out"]
    assert rows[2]["reason"].startswith("ValueError") and rows[4]["reason"] == "exit status 7"
    first, *later = (row["process"] for row in (rows[0], *rows[1::2]))
    assert first == later[0] and len(set(later)) == 3


def refuse():
    raise AssertionError("dq differs")


def timed_and_wrong():
    return {**process(), "ms": 3, **checked(refuse)}


def test_a_wrong_result_keeps_its_time_and_its_process():
    wrong, later = measure_cells([cell("a", timed_and_wrong), cell("b")])
    assert (wrong["status"], wrong["ms"]) == ("wrong", 3) and "dq differs" in wrong["reason"]
    assert wrong["process"] == later["process"]


def test_after_one_hang_the_others_of_its_family_go_last():
    hangs = [cell(name, partial(time.sleep, 100), 0.1, "stuck") for name in "ab"]
    assert [row["name"] for row in measure_cells([*hangs, cell("c")])] == list("acb")


def test_a_slow_import_is_no_hang(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\ntime.sleep(2)\ndef measure(): return {}")
    monkeypatch.syspath_prepend(tmp_path)
    (row,) = measure_cells([cell("a", importlib.import_module("slow").measure, 1)])
    assert row["status"] == "ok"


def test_cells_past_the_deadline_are_named():
    rows = measure_cells([cell("a", partial(time.sleep, 100)), cell("b")], seconds=0.5)
    assert [row["status"] for row in rows] == ["not reached"] * 2
