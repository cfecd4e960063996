import json
import re
import uuid

import pytest
from typer.testing import CliRunner

from splitserve.cli import app
from splitserve.core.errors import SplitserveError

RULES = " ".join(f"Rule {n} is to be kind." for n in range(30))


@pytest.fixture
def audit(tiny, tmp_path):
    def run(content, *flags):
        if not isinstance(content, bytes):
            content = "\n".join(map(json.dumps, content)).encode()
        (path := tmp_path / "prompts.jsonl").write_bytes(content)
        arguments = ["audit", str(path), "--model", tiny, *flags]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout

    return run


def chat(system, user):
    return {"messages": [{"role": "system", "content": system}, {"role": "user", "content": user}]}


def rates(report):
    return [float(rate) for rate in re.findall(r"([\d.]+)%", report)]


def test_the_estimate_matches_requests_rewritten_with_the_timestamp_last(audit):
    rows = [(f"2031-05-06T10:{n:02}:{n * 7 % 60:02}Z", f"{n * 37}?") for n in range(30)]
    report = audit([chat(f"Now: {time}\n{RULES}", question) for time, question in rows])
    rewritten = audit([chat(f"Now: \n{RULES}", question + time) for time, question in rows])
    assert "1. Varying timestamp at token 28 of 30 prompts" in report
    assert 'after   "<s>system: Now: "\n   line 1  "2031-05-06T10:00:00Z"' in report
    assert "Found no varying text" in rewritten
    now, estimate = rates(report)
    assert now < 5
    assert rates(rewritten) == [pytest.approx(estimate, abs=2.1)]  # a block, in 770 tokens


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("date", lambda n: f"2031-05-1{n}"),
        ("date", lambda n: f"March {n + 1}, 2031"),
        ("timestamp", lambda n: f"193000000{n}"),
        ("UUID", lambda n: uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
        ("id", lambda n: f"req_x{n}b"),
        ("number", lambda n: 7**n),
        ("text", lambda n: ["Ann", "Bo", "Cyd", "Di"][n]),
    ],
)
def test_a_field_is_named_and_shown_whole(audit, kind, value):
    report = audit([f"For {value(n)}. {RULES}" for n in range(4)])
    assert f"Varying {kind} at" in report
    assert f'line 2  "{value(1)}"' in report


def test_the_same_answer_to_different_questions_is_no_fault(audit):
    turns = [{"role": "assistant", "content": RULES}, {"role": "user", "content": "Why?"}]
    report = audit([{"messages": chat(RULES, f"{n}?")["messages"] + turns} for n in range(4)])
    assert "Found no varying text" in report


def test_prompt_text_cannot_act_on_the_terminal(audit):
    report = audit([f"\x1b[2J[red]{n}\x9b\u202e\r{n}{RULES}\x07{n}" for n in range(4)])
    assert r"\x1b[2J[red]" in report
    assert report.replace("\n", "").isprintable()


def test_every_form_of_line_and_file_reads_the_same(audit):
    text = f"é\u2028{RULES}"
    clean = audit([text] * 4, "--block-size", "4")
    assert "blocks of 4" in clean
    forms = [text, {"prompt": [text] * 2, "x": 1}, {"body": {"prompt": text, "messages": None}}]
    written = "\r\n \r\n".join(json.dumps(form, ensure_ascii=False) for form in forms)
    assert audit(written.encode("utf-8-sig"), "--block-size", "4") == clean
    with pytest.raises(SplitserveError, match="line 1: not valid utf-8; save the file as UTF-8"):
        audit(written.encode("utf-16"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "a"', "not one whole JSON value"),
        (b'"\xe9"', "not valid utf-8"),
        (b"[1]", "expected a JSON string"),
        (b'{"text": "a"}', "expected a JSON string"),
        (b'{"prompt": "a", "messages": []}', "it has both"),
        (b'{"prompt": [1, 259]}', "prompt has token id 259"),
        (b'""', "the prompt is empty"),
        (b'{"messages": [{"role": "boss"}]}', r"messages\[0\].role"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(audit, line, cause):
    with pytest.raises(SplitserveError, match=f"line 3: {cause}"):
        audit(b'{"prompt": [1, 2]}\n\n' + line)


def test_an_empty_file_is_refused(audit):
    with pytest.raises(SplitserveError, match="holds no prompt"):
        audit(b"\n")
