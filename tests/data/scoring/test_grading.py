"""Each grader, on rows that the real pipeline has made."""

import json
import os
import threading
from datetime import date
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from textwrap import dedent

import psutil
import pytest
from pydantic import ValidationError

from tests.kit.manifests import spec_of
from tests.kit.parts import until
from tests.kit.tokenizers import with_template
from tunelet_api.reasons import JobError, Reason
from tunelet_api.spec import Grader
from tunelet_data.chat.encoder import ChatEncoder
from tunelet_data.formats.turns import Conversation, ToolCall, Turn
from tunelet_data.scoring import grading
from tunelet_data.scoring.grading import check_references, grade
from tunelet_data.scoring.rows import RowBuilder, read_rows, write_rows

CALL = ToolCall("find", {"zip": "10115", "open": True})
PERSON = {"type": "object", "required": ["age"], "properties": {"age": {"$ref": "#/$defs/age"}}}
PERSON["$defs"] = {"age": {"type": "integer", "minimum": 0}}


@cache
def encoder(template):
    return ChatEncoder(with_template(template), spec_of().data, date.today())


def row_of(reference, *calls, template="qwen3", line=1):
    turns = [Turn("user", "Well?"), Turn("assistant", reference, has_loss=True, tool_calls=calls)]
    builder = RowBuilder(encoder(template), spec_of().data, "data.test")
    ((_, row),) = builder.rows([Conversation(turns, f"test.jsonl, line {line}")])
    return row


def grade_one(settings, row, answer):
    grader = Grader.model_validate(settings)
    (grades,) = grade([grader], [row], [answer])
    return grades[grader.metric]


def python(code, **settings):
    return {"type": "python", "code": dedent(code).strip("\n"), **settings}


@pytest.mark.parametrize(
    ("settings", "reference", "right", "wrong"),
    [
        ({"type": "exact"}, "Yes", ["Yes", " Yes\n", "<think>No</think>Yes"], ["yes", "Yes.", "", "<think>Yes"]),
        ({"type": "exact"}, "<think>Hm</think>Yes", ["Yes"], ["Hm"]),
        ({"type": "exact"}, "cafe\u0301", ["café"], ["cafe"]),
        ({"type": "json"}, '{"e\u0301": "e\u0301"}', ['{"é": "é"}'], ['{"é": "e"}']),
        ({"type": "exact", "ignoreCase": True}, "Straße", ["STRASSE"], ["Street"]),
        (
            {"type": "number"},
            "600 * 2 = <<600*2=1200>>1200\n#### 1,200",
            ["1200", "It is $1,200.00.", "From 3 we get 1.2e3", "2400/2", "pages 3-1200", "<think>7</think>1200"],
            ["1200, or 7", "-1200", "1,2000", "12.00", "none", "<think>1200</think>", "9" * 5000],
        ),
        ({"type": "number"}, "-0.5", ["-.5", "x = \u22121/2", "-$0.50"], ["0.5", "1-0.5", "-1/0"]),
        ({"type": "number", "tolerance": 0.1}, "0.3", ["0.4", "0.2"], ["0.41"]),
        (
            {"type": "json"},
            '{"a": 1, "b": [true, null]}',
            ['{"b":[true,null],"a":1.0}', '```json\n{"a": 1, "b": [true, null]}\n```'],
            ['{"a": 1, "b": [1, null]}', '{"a": 1}', 'Here: {"a": 1, "b": [true, null]}', "[" * 100_000],
        ),
        ({"type": "json", "schema": PERSON}, "any", ['{"age": 3}'], ['{"age": -1}', "{}", '{"age": 3', '{"age": NaN}']),
        ({"type": "json", "schema": {}}, "any", ["null", "[]"], ["", "NaN"]),
        ({"type": "regex", "pattern": r"^team: (ops|dev)$"}, "any", ["team: dev"], ["team: qa", "TEAM: dev"]),
        ({"type": "regex", "pattern": r"is (?P<answer>\w)"}, "It is B", ["is A? No, it is B"], ["is A", "B"]),
        ({"type": "regex", "pattern": r"is (?P<answer>\w)", "ignoreCase": True}, "B", ["It IS b"], ["is a"]),
    ],
)
def test_a_grader_tells_right_answers_from_wrong_ones(settings, reference, right, wrong):
    row = row_of(reference)
    assert [answer for answer in right if grade_one(settings, row, answer) != 1] == []
    assert [answer for answer in wrong if grade_one(settings, row, answer) != 0] == []


def xml_call(name="find", **arguments):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>\n"


@pytest.mark.parametrize(
    ("answer", "tool_call", "exact"),
    [
        (xml_call(zip=10115, open="true") + xml_call("clock"), 1, 1),
        (xml_call("clock") + xml_call(open=True, zip=10115), 1, 1),
        ("Sure." + xml_call(zip=10115, open=True) + xml_call("clock"), 1, 0),
        (xml_call(zip=10115, open=1) + xml_call("clock"), 0, 0),
        (xml_call(zip=10115, open=True, more=1) + xml_call("clock"), 0, 0),
        (xml_call("clock") * 2, 0, 0),
        (xml_call("clock"), 0, 0),
        ("", 0, 0),
    ],
)
def test_tool_calls_are_compared_by_name_and_arguments_in_any_order(answer, tool_call, exact, tmp_path):
    write_rows(tmp_path / "rows", [row_of("", CALL, ToolCall("clock", {}), template="qwen3_5_nothink")])
    graders = [Grader(type="toolCall"), Grader(type="exact")]
    assert grade(graders, read_rows(tmp_path / "rows"), [answer]) == [{"toolCall": tool_call, "exact": exact}]


def test_a_reference_may_have_no_call_or_spell_one_out():
    call = f"<tool_call>\n{json.dumps(CALL.plain())}\n</tool_call>"
    assert grade_one({"type": "toolCall"}, row_of("No need."), "I know.") == 1
    assert grade_one({"type": "toolCall"}, row_of("No need."), call) == 0
    assert grade_one({"type": "toolCall"}, row_of(call), call.replace(": ", ":")) == 1
    assert grade_one({"type": "exact"}, row_of(call), call) == 1
    assert check_references([Grader(type="toolCall")], [row_of(call)]) == []
    assert "passes any answer" in check_references([Grader(type="toolCall")], [row_of("No need.")])[0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"type": "regex", "pattern": "(a"}, "is not a regular expression: missing"),
        (python("def grade(answer):\n  return 1 +"), "line 2: invalid syntax"),
        (python("def grade(answer): pass\nreturn 1"), "line 2: 'return' outside function"),
        (python("def score(answer): pass"), "must define a function"),
        (python("def grade(output, reference): pass"), "line 1: grade is called by keyword, with answer, reference"),
    ],
)
def test_a_bad_pattern_or_code_is_refused_with_the_manifest(settings, message):
    with pytest.raises(ValidationError, match=message):
        Grader.model_validate(settings)


def test_a_schema_cannot_refer_to_another_document():
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for reference in (f"http://127.0.0.1:{server.server_port}/age.json", "#/$defs/missing"):
            schema = {"properties": {"age": {"$ref": reference}}}
            with pytest.raises(JobError, match="which is not part of it"):
                grade_one({"type": "json", "schema": schema}, row_of("any"), '{"age": 1}')
        server.shutdown()
    assert requests == []


@pytest.mark.parametrize(
    "settings", [{"type": "regex", "pattern": "(a+)+$"}, {"type": "json", "schema": {"pattern": "(a+)+$"}}]
)
def test_a_pattern_that_backtracks_for_ever_is_stopped(settings, monkeypatch):
    monkeypatch.setattr(grading, "MAX_SECONDS", 0.1)
    with pytest.raises(JobError, match=r"takes over 0.1 s for test.jsonl, line 1"):
        grade_one(settings, row_of("any"), json.dumps("a" * 60 + "!"))


def test_a_python_function_gets_the_arguments_that_it_names_and_no_credentials(monkeypatch, capfd):
    monkeypatch.setenv("OPENAI_API_KEY", "my-secret")
    code = f"""
        import os
        def grade(reference, answer, prompt, tool_calls, scale=0.5):
            print("no newline", end="")
            assert os.getpid() != {os.getpid()}
            assert "my-secret" not in str(os.environ)
            assert prompt == [{{"role": "user", "content": "Well?"}}]
            return len(tool_calls) + scale * (answer == reference)
    """
    rows = [row_of("é"), row_of("", CALL), row_of("x")]
    answers = ["<think>Hm</think>é", f"<tool_call>\n{json.dumps(CALL.plain())}\n</tool_call>", "y" * 100_000]
    grades = grade([Grader.model_validate(python(code, name="mine"))], rows, answers)
    assert grades == [{"mine": 0.5}, {"mine": 1.5}, {"mine": 0}]
    assert "no newline" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / len(answer)", "line 3: ZeroDivisionError"),
        ("return 1 if answer else None", "TypeError: grade must return a bool or a finite number, not None"),
        ("return 1 if answer else float('nan')", "TypeError: grade must return .* not nan"),
        ("return 1 if answer else '1'", "TypeError: grade must return .* not '1'"),
        ("return 1 if answer else sys.exit(0)", "line 3: SystemExit"),
        ("return 1 if answer else os._exit(3)", "its process ended with code 3"),
        ("return 1 if answer else time.sleep(99)", "line 3: it takes over 1 s"),
    ],
)
def test_an_error_of_a_python_function_names_the_row_and_the_line(body, message):
    grader = Grader.model_validate(python(f"import os, sys, time\ndef grade(answer):\n  {body}", timeoutSeconds=1))
    with pytest.raises(JobError, match=f"The grader python fails on test.jsonl, line 7: {message}") as raised:
        grade([grader], [row_of("a"), row_of("a", line=7)], ["a", ""])
    assert raised.value.reason == Reason.GRADER_FAILED


def test_a_missing_import_is_named():
    with pytest.raises(JobError, match="does not load: line 1: ModuleNotFoundError"):
        grade_one(python("import no_such_module\ndef grade(): pass"), row_of("a"), "a")


def test_a_function_that_hangs_sends_heartbeats_and_leaves_no_process(tmp_path):
    code = f"""
        import signal, subprocess
        def grade():
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            child = subprocess.Popen(["sleep", "99"])
            open({str(tmp_path / "pid")!r}, "w").write(str(child.pid))
            child.wait()
    """
    heartbeats = []
    with pytest.raises(JobError, match="line 1: it takes over 2 s"):
        grade(
            [Grader.model_validate(python(code, timeoutSeconds=2))], [row_of("a")], [""], lambda: heartbeats.append(1)
        )
    assert len(heartbeats) > 2

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    until(has_ended, "the function's own child to end", 10, 0.05)


def test_a_rank_without_rows_grades_nothing():
    assert grade([Grader.model_validate(python("def grade(): pass"))], [], []) == []
