import gzip
import json

import pytest

from splitserve.core.errors import SplitserveError
from splitserve.loadtest.load.trace import TraceHints, TraceRequest
from splitserve.loadtest.load.trace_file import read_trace
from splitserve.loadtest.load.workload import trace_digest

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-03-20 23:59:58.2500000,1200,7\n2024-03-21 00:00:01.0000000,30,9\n"
BURSTGPT = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n"
LINE = '{"timestamp": 1500, "input_length": 600, "output_length": 5, "hash_ids": [0, 1]}\n'


def read(tmp_path, text, encoding="utf-8", **hints):
    (path := tmp_path / "trace").write_bytes(
        text if isinstance(text, bytes) else text.encode(encoding)
    )
    return read_trace(path, TraceHints(**hints))


def mooncake(*rows, **more):
    keys = ("timestamp", "input_length", "hash_ids")
    lines = (dict(zip(keys, row, strict=False), output_length=5, **more) for row in rows)
    return "\n".join(map(json.dumps, lines))


def conversation(*messages):
    return {"conversations": [{"from": who, "value": "four" * size} for who, size in messages]}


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


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
def test_an_azure_trace_reads_the_same_with(tmp_path, text, encoding):
    expected = [TraceRequest(0, 1200, 7, ()), TraceRequest(2.75, 30, 9, ())]
    assert read(tmp_path, text, encoding) == expected


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_another_encoding_is_refused_with_its_remedy(tmp_path, encoding):
    with pytest.raises(SplitserveError, match="is not UTF-8 text; save it as UTF-8"):
        read(tmp_path, f"März\n{AZURE}", encoding)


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
        (LINE + LINE.replace('"timestamp": 1500, ', ""), "line 2 has no timestamp"),
        (f"[{LINE}, 7]", "item 2 is not a JSON object"),
        (f"[{LINE}, {LINE.replace('600', '-1')}]", "item 2: input_length is '-1'"),
        (f"[{LINE},", "not one whole JSON array"),
        ("[]", "no request"),
        ('{"prompt": "Hi"}', "line 1 has none of .*Azure.*ShareGPT"),
        (mooncake((0, 40, [1, 2, 3]), (9, 64, [1, 2, 3, 4]), (9, 99, [1, 2])), "line 3: .* of 16"),
        (mooncake((0, 40, [1, 2])), "blocks of 16 or 32 tokens; give --trace-block-size"),
        (mooncake((0, 40), (0.42, 40)), "fractions.*give --trace-time-unit"),
        (mooncake((0, 48, [1, 2, 3]), (400.5, 48, [1, 2, 3])), "fractions.*--trace-time-unit"),
        (mooncake((1735689600, 40), (1735689900, 40)), "Unix seconds; give --trace-time-unit"),
        (
            mooncake((0, 99, [1]), (1, 600, [1, 2]), chat_id=1, parent_chat_id=-1),
            "give --trace-time-unit",
        ),
        (VIDUR + "1735689600000,1,1", "too large.*give --trace-time-unit"),
        (VIDUR + "5,1,1\n1.250,1,1", "line 3: .* thousands or decimals"),
        (VIDUR + "0,1,1\n-2,1,1", "line 3: arrived_at is '-2'"),
        (VIDUR + "nan,1,1", "line 2: arrived_at is 'nan'"),
        (VIDUR.replace("arrived_at", "arrival") + "0,1,1", "no arrived_at.*give --rate"),
        (BURSTGPT + "5,GPT-4,9,0,9,API log", "only failed requests"),
        (json.dumps([conversation(("human", 1))]), "no conversation with both"),
        (json.dumps([conversation(), conversation(("bot", 1))]), "item 2 has a message from 'bot'"),
        ('{"conversations": [{"from": "human"}]}', "line 1 has a message with no text"),
        (gzip.compress(LINE.encode())[:-9], "damaged or unfinished gzip"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
    ],
)
def test_a_broken_trace_names_the_line_and_the_cause(tmp_path, text, message):
    with pytest.raises(SplitserveError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize(
    "text",
    [
        BURSTGPT + "1,GPT-4,0,0,0,API log\n5,GPT-4,1200,7,1207,API log\n"
        "6,GPT-4,80,0,80,API log\n8,ChatGPT,30,9,39,Conversation log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens\n"
        "19440110.0,,2,GPT-4,1200,7\n19440113.0,1722ac82-0a46,43,GPT-4,30,9\n"
        "19440114.0,,0,GPT-4,30,\n",
        VIDUR + "0.0,1200,7\n3.0,30,9\n",
        VIDUR + "61.125,1200,7\n64.125,30,9\n",
        VIDUR + "1.25e-1,1200.0,7.0\n3.125,30.0,9.0\n",
        VIDUR.replace(",", ";") + "0,125;1200;7\n3,125;30;9\n",
        VIDUR + '998.5,1200,7\n"1,001.5",30,9\n',
        "timestamp,input_length,output_length\n0,1200,7\n3000,30,9\n",
        '{"timestamp": 0, "input_length": 1200, "output_length": 7, "hash_ids": []}\n'
        '{"timestamp": 3000, "input_length": 30, "output_length": 9, "hash_ids": null}\n',
        '[\n{"timestamp": "2025-01-01T10:00:00Z", "input_length": 1200, "output_length": 7},\n'
        '{"timestamp": "2025-01-01T10:00:03Z", "input_length": 30, "output_length": 9}]',
    ],
)
def test_each_layout_is_read_in_its_own_unit_and_from_gzip_too(tmp_path, text):
    expected = [TraceRequest(0, 1200, 7, ()), TraceRequest(3, 30, 9, ())]
    assert read(tmp_path, text) == read(tmp_path, gzip.compress(text.encode())) == expected


def test_alibabas_layout_has_seconds_small_blocks_and_conversations(tmp_path):
    lines = [
        mooncake((1.5, 16, [0]), chat_id=7, parent_chat_id=-1),
        mooncake((2, 9, [1]), chat_id=8, parent_chat_id=-1),
        mooncake((4.25, 33, [0, 2, 3]), chat_id=9, parent_chat_id=7),
    ]
    trace = read(tmp_path, "\n".join(lines))
    read_as = [(r.time_s, r.block_tokens, r.conversation) for r in trace]
    assert read_as == [(0, 16, 0), (0.5, 16, 1), (2.75, 16, 0)]


@pytest.mark.parametrize(("size", "last_has_id"), [(64, True), (64, False), (512, False)])
def test_the_block_size_is_the_only_one_that_the_ids_fit(tmp_path, caplog, size, last_has_id):
    rows = [(900 * n, n * size + 5, list(range(n + last_has_id))) for n in (1, 3, 8)]
    with caplog.at_level("INFO", "splitserve"):
        assert {r.block_tokens for r in read(tmp_path, mooncake(*rows))} == {size}
    assert f"times in ms, over 6.300 s; an id for each {size} tokens" in caplog.text


def test_flags_settle_what_a_file_leaves_open(tmp_path):
    text = mooncake((0, 40, [1, 2]), (0.42, 40, [1, 3]))
    last = read(tmp_path, text, time_unit="s", block_tokens=20)[-1]
    assert last == TraceRequest(0.42, 40, 5, (1, 3), 20)
    untimed = "num_prefill_tokens,num_decode_tokens,pd_ratio\n90,3,30.0\n8,4,2.0"
    assert read(tmp_path, untimed, has_pace=True) == [
        TraceRequest(None, 90, 3, ()),
        TraceRequest(None, 8, 4, ()),
    ]


RECORDING = '{"splitserve_trace":1,"block_tokens":64,"started_ms":0}'
SHAREGPT = json.dumps([conversation(("human", 2), ("gpt", 3))])


@pytest.mark.parametrize(
    ("text", "hints", "flag"),
    [
        (RECORDING, {"time_unit": "s"}, "time-unit"),
        (RECORDING, {"block_tokens": 16}, "block-size"),
        (SHAREGPT, {"time_unit": "s"}, "time-unit"),
        (SHAREGPT, {"block_tokens": 16}, "block-size"),
        (AZURE, {"time_unit": "s"}, "time-unit"),
        (AZURE, {"block_tokens": 16}, "block-size"),
        ("num_prefill_tokens,num_decode_tokens\n9,3", {"time_unit": "s"}, "time-unit"),
    ],
)
def test_a_flag_that_the_file_has_no_use_for_is_refused(tmp_path, text, hints, flag):
    with pytest.raises(SplitserveError, match=f"--trace-{flag} does not apply"):
        read(tmp_path, text, has_pace=True, **hints)


@pytest.mark.parametrize("rows", [[(0, 9, [1]), (0.5, 9, [1])], [(0, 9), (2, 9)]])
def test_milliseconds_that_may_be_seconds_are_not_taken_in_silence(tmp_path, caplog, rows):
    assert read(tmp_path, mooncake(*rows))[-1].time_s == rows[-1][0] / 1e3
    assert "give --trace-time-unit" in caplog.text


def test_sharegpt_gives_a_conversation_for_each_that_has_an_answer(tmp_path):
    items = [
        conversation(
            ("system", 2), ("human", 3), ("gpt", 7), ("human", 1), ("gpt", 4), ("user", 9)
        ),
        conversation(),
        conversation(("gpt", 20), ("human", 2), ("chatgpt", 3), ("gpt", 3)),
        conversation(("human", 2), ("gpt", 0)),
        {
            "messages": [
                {"role": "user", "content": "你好世界"},
                {"role": "assistant", "content": "A"},
            ]
        },
    ]
    expected = [
        TraceRequest(None, 5, 7, (), next_turns=((1, 4),)),
        TraceRequest(None, 22, 6, ()),
        TraceRequest(None, 3, 1, ()),
    ]
    assert read(tmp_path, json.dumps(items, indent=2)) == expected
    assert read(tmp_path, "\n".join(map(json.dumps, items))) == expected


def test_a_traces_digest_is_the_one_that_stored_baselines_hold(tmp_path):
    recording = (
        '{"splitserve_trace":1,"block_tokens":64,"started_ms":0}\n{"arrived_ms":5,"tenant":1,'
        '"outcome":"finished","prompt_tokens":4,"output_tokens":8,"n":1,"block_ids":[3]}'
    )
    digests = [trace_digest(read(tmp_path, text)) for text in (AZURE, LINE, recording)]
    assert digests == ["b2a51de2cf4a354e", "a8f2762cdbf21c8e", "4429533aa8180d41"]
