"""What a template writes, the reader reads back and the grammar allows, in every format."""

import json
import random

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from splitserve.config.chat import REASONING_PARSERS, TOOL_CALL_PARSERS
from splitserve.core.requests.sampling import StructuredOutputs
from splitserve.text.formats.known import CALL_FORMATS, REASONING_FORMATS
from support.checkpoints import EOS
from support.formats import FAMILIES, accepts, model_of

ASK = [{"role": "user", "content": "Go"}]
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "flag": {"type": "boolean"},
    "mode": {"enum": ["1", "true", "none"]},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "note": {"type": ["string", "null"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": {"$ref": "#/$defs/place"},
}
PLACE = {"type": "object", "properties": {"at": {"type": "array"}}, "additionalProperties": False}
SCHEMA = {"properties": PROPERTIES, "required": ["text"], "$defs": {"place": PLACE}}
TOOLS = [
    {"type": "function", "function": {"name": "edit", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "edit.now"}},
]
AWKWARD = [*"\"'\\\n <>/{}[](),=é京🙂a", "</tool_call>", "</param", "[ARGS]", "12", "null", "```"]
TEXTS = st.lists(st.sampled_from(AWKWARD), max_size=8).map("".join)
OPTIONAL = {
    "count": st.integers(-(10**12), 10**12),
    "ratio": st.floats(-1e6, 1e6).map(lambda number: round(number, 3) + 0.0),
    "flag": st.booleans(),
    "mode": st.sampled_from(["1", "true", "none"]),
    "limit": st.none() | st.integers(0, 9),
    "note": st.none() | TEXTS.filter(lambda text: text.strip() != "null"),
    "tags": st.lists(TEXTS, max_size=2),
    "place": st.just({}) | st.just({"at": [None, True, 1.5, {"a": []}]}),
}
ARGUMENTS = st.fixed_dictionaries({"text": TEXTS}, optional=OPTIONAL).map(
    lambda given: {key: given[key] for key in PROPERTIES if key in given}
)
CALLS = st.tuples(st.just("edit"), ARGUMENTS) | st.just(("edit.now", {}))
LONG = [("edit", {"text": "line\n" * 40, "count": 3, "tags": ["a"]}), ("edit.now", {})]


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


def turn(calls, said="", thought=""):
    """An assistant's message and the results of its calls, which are (name, arguments[, id])."""
    made = [
        {"id": [*call, f"call{i:05}"][2], "function": {"name": call[0], "arguments": call[1]}}
        for i, call in enumerate(calls)
    ]
    message = {"role": "assistant", "content": said, "tool_calls": made}
    message |= {"reasoning_content": thought} if thought else {}
    return [message, *({"role": "tool", "tool_call_id": c["id"], "content": "Done"} for c in made)]


def reply_of(model, messages, past=ASK):
    """The tokens with which the template goes on from the prompt, up to the end of the turn."""
    prompt, _ = model.prompt(past, tools=TOOLS)
    whole, _ = model.prompt([*past, *messages], tools=TOOLS)
    assert whole[: len(prompt)] == prompt
    return whole[len(prompt) : whole.index(EOS, len(prompt))]


def calls_in(choice):
    return [(call.name, json.loads(call.arguments)) for call in choice.tool_calls]


def same(calls, others):
    return json.dumps(calls) == json.dumps(others)  # to Python, 1 equals True


@st.composite
def replies(draw, family):
    traits = FAMILIES[family]
    calls = draw(st.lists(CALLS, min_size=1, max_size=traits.most_calls))
    said = draw(st.sampled_from(["", "So [a] <b> 京都"])) if traits.speaks else ""
    return calls, said, "Hm, <so> [it] is" if traits.thinks else ""


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelt"])
def test_a_call_comes_back_however_its_tokens_are_cut(family, has_tokens):
    model = model_of(family, has_tokens)

    @settings(max_examples=25, deadline=None)
    @given(replies(family), st.data())
    def check(reply, data):
        calls, said, thought = reply
        ids = reply_of(model, turn(*reply))
        cuts = data.draw(st.just(range(len(ids))) | st.lists(st.integers(0, len(ids)), max_size=9))
        choice, _ = model.read(model.prompt(ASK, tools=TOOLS)[1], ids, cuts)
        assert same(calls_in(choice), calls)
        assert (choice.text, choice.reasoning_content) == (said, thought)
        assert choice.finish_reason == "tool_calls"

    check()


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelt"])
def test_the_grammar_allows_what_the_template_writes(family, has_tokens):
    model = model_of(family, has_tokens)
    strict = [TOOLS[0] | {"function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
    free = model.matcher(ASK, tools=strict)
    required = model.matcher(ASK, tools=TOOLS, tool_choice="required")
    single = model.matcher(ASK, tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    named = model.matcher(ASK, tools=TOOLS, tool_choice={"function": {"name": "edit"}})

    @settings(max_examples=10, deadline=None)
    @given(replies(family))
    def check(reply):
        calls, said, _ = reply
        ids = reply_of(model, turn(*reply))
        assert accepts(free, ids)
        assert accepts(required, ids) == (not said)
        assert accepts(single, ids) == (not said and len(calls) == 1)
        assert accepts(named, ids) == (not said and [name for name, _ in calls] == ["edit"])

    check()


def test_the_next_prompt_extends_the_last_one_and_its_answer(family):
    model = model_of(family)

    @settings(max_examples=10, deadline=None)
    @given(st.tuples(replies(family), replies(family)))
    def check(turns):
        past = ASK
        for number, (calls, said, thought) in enumerate(turns):
            own = [(*call, f"own{number}{index:05}") for index, call in enumerate(calls)]
            prompt, markup = model.prompt(past, tools=TOOLS)
            ids = reply_of(model, turn(own, said, thought), past)
            answer, _ = model.read(markup, ids)
            returned = [(call.name, call.arguments, call.id) for call in answer.tool_calls]
            past = [*past, *turn(returned, answer.text, answer.reasoning_content)]
            assert model.prompt(past, tools=TOOLS)[0][: len(prompt) + len(ids)] == prompt + ids

    check()


def test_a_long_value_streams_as_it_is_written(family):
    model = model_of(family)
    ids = reply_of(model, turn(LONG[:1], thought="Hm" * FAMILIES[family].thinks))
    _, chunks = model.read(model.prompt(ASK, tools=TOOLS)[1], ids, range(len(ids)))
    pieces = [call.arguments for chunk in chunks for call in chunk.tool_calls]
    assert len(pieces) > 160 and max(map(len, pieces)) < 16


@pytest.mark.parametrize("has_tokens", [True, False], ids=["tokens", "spelt"])
def test_an_answer_that_is_cut_anywhere_leaves_no_markup(family, has_tokens):
    model = model_of(family, has_tokens)
    calls = [("edit", {"text": "a", "count": 3, "tags": ["b"]}), ("edit.now", {})]
    ids = reply_of(model, turn(calls[: FAMILIES[family].most_calls]))
    markup = model.prompt(ASK, tools=TOOLS, tool_choice="required")[1]
    whole = model.read(markup, ids)[0].tool_calls
    for end in range(1, len(ids)):
        choice, _ = model.read(markup, ids[:end], finish_reason="length")
        assert (choice.text.strip(), choice.reasoning_content.strip()) == ("", ""), end
        assert choice.finish_reason == "length"
        for call, meant in zip(choice.tool_calls, whole, strict=False):
            assert call.name == meant.name and meant.arguments.startswith(call.arguments)


def test_an_answer_in_words_stays_one(family):
    model, said = model_of(family), "It is <b>[1]</b>, or f(x=1)."
    thought = "Hm" * FAMILIES[family].thinks
    ids = reply_of(model, turn([], said, thought))
    choice, _ = model.read(model.prompt(ASK, tools=TOOLS)[1], ids, range(len(ids)))
    assert (choice.text, choice.reasoning_content, choice.tool_calls) == (said, thought, [])
    assert accepts(model.matcher(ASK, tools=TOOLS, parallel_tool_calls=False), ids)
    assert not accepts(model.matcher(ASK, tools=TOOLS, tool_choice="required"), ids)
    assert accepts(model.matcher(ASK, StructuredOutputs(choice=[said, "No"])), ids)
    assert not accepts(model.matcher(ASK, StructuredOutputs(choice=["No"])), ids)


STRICT = {
    "code": {"type": "string", "pattern": "^[a-c]+$|x\\d", "maxLength": 4},
    "day": {"type": "string", "format": "date"},
    "host": {"type": "string", "format": "ipv4"},
    "size": {"type": "integer", "minimum": 3, "maximum": 12},
    "either": {"anyOf": [{"type": "string", "maxLength": 2}, {"enum": [7, None]}]},
    "short": {"type": "string", "minLength": 1, "maxLength": 3},
    "tree": {"$ref": "#/$defs/tree"},
    "flag": {"const": True},
}
TREE = {"type": "array", "items": {"$ref": "#/$defs/tree"}, "maxItems": 1}


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": STRICT, "required": ["size", "either"], "$defs": {"tree": TREE}},
        {
            "anyOf": [
                {"properties": {"a": {"const": "5"}}, "required": ["a"]},
                {"const": {"b": 5}},
            ],
            "additionalProperties": {"enum": ["5", 5]},
        },
    ],
    ids=["values", "branches"],
)
def test_whatever_a_strict_grammar_allows_is_read_as_a_valid_call(family, schema):
    model, chance = model_of(family), random.Random(0)
    ask = {"tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}]}
    ask["tool_choice"] = {"function": {"name": "f"}}
    start, markup = model.matcher(ASK, **ask), model.prompt(ASK, **ask)[1]
    favourites = [*model.encode('\n</}])"1abx'), *model.template.markers]
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    finished = 0
    for _ in range(20):
        matcher, ids = start.deep_copy(), []
        while len(ids) < 1500 and not (ids and matcher.is_accepting()):
            mask = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            allowed = [token for token in favourites if mask[token] and chance.random() < 0.7]
            ids.append(chance.choice(allowed or [i for i, bias in enumerate(mask) if bias]))
            matcher.consume_token(ids[-1])
        if matcher.is_accepting():
            ((name, arguments),) = calls_in(model.read(markup, ids)[0])
            assert name == "f" and validator.is_valid(arguments), arguments
            finished += 1
    assert finished > 10


def test_the_template_picks_the_format(family):
    assert model_of(family).template.traits.calls.names[0] == FAMILIES[family].parser


def test_every_format_has_a_template_here_and_its_names_in_the_settings():
    assert {model_of(family).template.traits.calls for family in FAMILIES} == {*CALL_FORMATS}
    assert {name for each in CALL_FORMATS for name in each.names} == {*TOOL_CALL_PARSERS}
    assert {name for each in REASONING_FORMATS for name in each.names} == {*REASONING_PARSERS}
