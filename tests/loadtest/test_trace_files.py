import pytest

from splitserve.errors import SplitserveError
from splitserve.loadtest.load.trace_file import TraceRequest, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-20 23:59:58.2500000,1200,7\n2024-03-21 00:00:01.0000000,30,9\n"
LINE = '{"timestamp": 1500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'


def read(tmp_path, text, encoding="utf-8"):
    (path := tmp_path / "trace").write_bytes(text.encode(encoding))
    return read_trace(path)


def dated(first, second):
    return f'{HEADER}"{first}",1200,7\n"{second}",30,9\n'


SAVED = {
    "clean": AZURE,
    "semicolons and decimal commas": AZURE.replace(",", ";").replace(".", ","),
    "tabs": AZURE.replace(",", "\t"),
    "other letter case": AZURE.lower(),
    "a title and blank rows": f"Trace of March,,\n\n{AZURE},,\n\n".replace("\n", "\r\n"),
    "thousands": AZURE.replace("1200", '"1,200"'),
    "whole decimals": AZURE.replace("1200", "1200.0"),
    "exponents": AZURE.replace("1200", "1.200E+03"),
    "day first": dated("20.03.2024 23:59:58,25", "21.03.2024 00:00:01"),
    "month first": dated("3/20/24 11:59:58.25 PM", "3/21/24 12:00:01 AM"),
    "month names": dated("Mar 20, 2024 23:59:58.25", "21-Mar-2024 0:00:01"),
    "time zones": dated("2024-03-20T23:59:58.25Z", "2024-03-21T01:00:01+01:00"),
    "one unclear day": dated("01/02/2024 10:00:00", "01/02/2024 10:00:02.75"),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_an_azure_trace_reads_the_same_with(tmp_path, text, encoding):
    expected = [TraceRequest(0, 1200, 7, ()), TraceRequest(2.75, 30, 9, ())]
    assert read(tmp_path, text, encoding) == expected


@pytest.mark.parametrize(
    "text",
    [
        LINE.replace("1500", "4000") + LINE.replace("[0, 1]", '["0", 1.0]'),
        f"My trace\r\n{LINE.upper()}\r\n{LINE.replace('1500', '4000.0')}",
        "timestamp;input_length;output_length;hash_ids\n0;600;5;[0, 1]\n2500;600;5;[0, 1]",
    ],
)
def test_a_mooncake_trace_is_put_in_time_order(tmp_path, text):
    assert read(tmp_path, text) == [TraceRequest(t, 600, 5, (0, 1)) for t in (0, 2.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "header"),
        (HEADER, "no request"),
        (AZURE.replace(",30,", ",-30,"), "line 3: ContextTokens is '-30'"),
        (AZURE.replace(",30,", ",,"), "line 3: ContextTokens"),
        (AZURE.replace("1200", "1,200"), "line 2 has 4 cells"),
        (dated("59:58.3", "00:01.0"), "line 2: .* seconds"),
        (dated("3/20/2024 23:59", "3/21/2024 0:00"), "line 2: .* seconds"),
        (dated("01/02/2024 23:59:58", "02/02/2024 00:00:01"), "line 3: .* day or the month"),
        (dated("2024-03-20 23:59:58", "2024-13-40 00:00:01"), "line 3: .* date"),
        (LINE + LINE[:30], "line 2 is not one whole JSON object"),
        (LINE + LINE.replace("output_", "out_"), "line 2 has no output_length"),
        (LINE.replace("600", "1.234"), "line 1: input_length"),
        (LINE.replace("600", "6000"), "line 1: hash_ids .* 12 blocks"),
    ],
)
def test_a_broken_trace_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(SplitserveError, match=message):
        read(tmp_path, text)
