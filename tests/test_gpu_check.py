from tests import gpu_check


def test_it_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "GRACE", 0.5)
    programs = {"fails": "1 / 0", "hangs": "print('begun'); import time; time.sleep(99)", "works": "print('fine')"}
    stages = {name: (3 if name == "works" else 1, ["-c", code]) for name, code in programs.items()}
    assert gpu_check.main(tmp_path / "report", stages, 6)
    text = (tmp_path / "report").read_text()
    outcomes = [line.rpartition(",")[0] for line in text.splitlines()[1:4]]
    assert outcomes == ["fails: FAILED with status 1", "hangs: FAILED to end in time", "works: passed"]
    assert all(each in text for each in ("ZeroDivisionError", "begun", "fine"))
