from splitserve.tools.doctor.running import run_apart
from support.troubled_work import crash, spoil_the_process, use_the_process


def test_a_check_that_spoils_or_ends_its_process_fails_alone():
    checks = {"a": spoil_the_process, "b": use_the_process, "c": crash, "d": use_the_process}
    outcomes = {check.name: check for check in run_apart(checks, 1)}
    assert [outcomes[name].status for name in checks] == ["fail", "ok", "fail", "ok"]
    assert "illegal memory access" in outcomes["a"].detail
