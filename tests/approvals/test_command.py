import json

from spanbrake.approvals import Approvals
from spanbrake.console.main import main
from support.asking import PATIENCE, cli, in_thread, question


def test_another_process_lists_and_approves_once(url, person):
    run = in_thread(Approvals([person]).ask, question(shown={"to": "ann\nTurn: 9\u202e"}))
    request = person.next()
    listed = cli("list", SPANBRAKE_APPROVALS_URL=url).stdout
    assert listed.startswith('billing asks to run pay\n  to = "ann\\nTurn: 9\\u202e"\nTurn: 3\n')
    assert request.id in listed

    first = cli("approve", request.id, "--url", url, "--by", "bo", "--note", "checked")
    assert (first.returncode, first.stdout[:22]) == (0, "Decided: approve by bo")
    assert run.result(PATIENCE).note == "checked"
    for action, code in (("approve", 0), ("reject", 1)):
        again = cli(action, request.id, "--url", url)
        assert (again.returncode, again.stdout) == (
            code,
            f"{first.stdout[:-1]} Nothing was changed.\n",
        )


def test_an_escalation_is_shown_and_decided(person, capsys):
    asked = question(kind="escalation", failure_type="transient", detail="x" * 300, shown={})
    run = in_thread(Approvals([person]).ask, asked)
    request = person.next()
    assert main(["approvals"]) == 0
    assert "[CUT: " in capsys.readouterr().out
    assert main(["approvals", "show", request.id]) == 0
    shown = capsys.readouterr().out
    for fact in ("Failure: transient", "x" * 300, "Answer retry, skip or abort by"):
        assert fact in shown

    assert main(["approvals", "approve", request.id]) == 2
    assert "takes retry, skip or abort" in capsys.readouterr().err
    assert main(["approvals", "decide", request.id.upper(), "Skip", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["applied"]
    assert run.result(PATIENCE).choice == "skip"

    main(["approvals", "list"])
    assert "Nothing waits" in capsys.readouterr().out
    main(["approvals", "list", "--all", "--json"])
    assert [one["choice"] for one in json.loads(capsys.readouterr().out)] == ["skip"]


def test_mistakes_are_named_without_a_traceback_or_a_password(home, capsys):
    assert main(["approvals", "approve", "abc"]) == 2
    assert "approvals.db does not exist" in capsys.readouterr().err
    assert not home.exists()
    assert main(["approvals", "list", "--url", "postgresql://app:hunter2%zz@127.0.0.1/app"]) == 2
    error = capsys.readouterr().err
    assert "not a valid PostgreSQL URL" in error
    assert "hunter2" not in error
