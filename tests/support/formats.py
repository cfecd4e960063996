# ruff: noqa: RUF001
"""A small chat template for each format of tool calls, and a model's replies in it."""

import functools
import itertools
import re
from dataclasses import dataclass

from llguidance import LLTokenizer
from tokenizers import AddedToken

from splitserve.core.outputs import Chunk, join_chunks
from splitserve.core.requests.chat import Chat
from splitserve.text.chat_template import ChatTemplate
from splitserve.text.detokenizer import Detokenizer
from splitserve.text.grammar import write_grammar
from splitserve.text.grammar_compiler import Converter, compile_grammar
from splitserve.text.markup_reader import MarkupReader
from support.checkpoints import CHAT_TEMPLATE, EOS, byte_tokenizer

_FRAME = (
    "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}REPLY"
    "{% else %}{{ m.tool_call_id }}{{ m.content }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: BEGUN{% endif %}"
)
_SHORTHAND = {
    "NAME": "{{ c.function.name }}",
    "JSON": "{{ c.function.arguments | tojson }}",
    "KEY": "{{ key }}",
    "BARE": "{{ value if value is string else value | tojson }}",
    "EACH(": "{% for key, value in c.function.arguments.items() %}",
    ")EACH": "{% endfor %}",
    "SAID": "{{ m.content }}",
    "THOUGHT": "{{ m.reasoning_content }}",
}
_TOKEN = re.compile(
    r"<[|｜][^<>]+[|｜]>|\[/?[A-Z_]+\]|</?(?:[\w:]*tool_call|think|arg_\w+)>|｜DSML｜"
)


def _template(call, around="(CALLS)", between="", start="SAID", begun=""):
    calls = "{% for c in m.tool_calls %}" + call
    calls += "{% if not loop.last %}{{ " + repr(between) + " }}{% endif %}{% endfor %}"
    reply = start + "{% if m.tool_calls %}" + around.replace("(CALLS)", calls) + "{% endif %}"
    source = _FRAME.replace("REPLY", reply).replace("BEGUN", begun)
    for short, long in _SHORTHAND.items():
        source = source.replace(short, long)
    return source.replace("\n", "{{ '\\n' }}")  # or Jinja would trim those after its own tags


_OBJECT = """{{ '{' }}"name": "NAME", "arguments": JSON}"""
_THINKS = "<think>\nTHOUGHT\n</think>\n\nSAID"
_DEEPSEEK = "<｜tool▁calls▁begin｜>(CALLS)<｜tool▁calls▁end｜>"
_DSML = (
    '<｜DSML｜invoke name="NAME">\nEACH(<｜DSML｜parameter name="KEY" '
    'string="{{ (value is string) | tojson }}">BARE</｜DSML｜parameter>\n)EACH</｜DSML｜invoke>\n'
)
_PYTHON = (
    "NAME(EACH(KEY={{ value if value is none or value is boolean else value | tojson }}"
    "{{ '' if loop.last else ', ' }})EACH)"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('an id has nine characters') }}{% endif %}"
_ONE = "{% if loop.index > 1 %}{{ raise_exception('one call only') }}{% endif %}"
_ANALYSIS = "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
_ANALYSIS += "<|start|>assistant{% endif %}"
_ANALYSIS += "{% if not m.tool_calls %}<|channel|>final<|message|>SAID{% endif %}"


@dataclass(frozen=True)
class Family:
    parser: str
    template: str
    thinks: bool = False
    speaks: bool = True  # before its calls
    most_calls: int = 3


FAMILIES = {
    "hermes": Family(
        "hermes", _template(f"<tool_call>\n{_OBJECT}\n</tool_call>", "(CALLS)", "\n", _THINKS), True
    ),
    "smollm2": Family("smollm2", CHAT_TEMPLATE),
    "qwen xml": Family(
        "qwen3_xml",
        _template(
            "<tool_call>\n<function=NAME>\nEACH(<parameter=KEY>\n"
            "{{ value | tojson if value is iterable and value is not string else value }}"
            "\n</parameter>\n)EACH</function>\n</tool_call>",
            between="\n",
            start=_THINKS,
            begun="<think>\n",
        ),
        thinks=True,
    ),
    "llama json": Family(
        "llama3",
        _template(_ONE + _OBJECT.replace('"arguments"', '"parameters"')) + "{# ipython #}",
        speaks=False,
        most_calls=1,
    ),
    "pythonic": Family("pythonic", _template(_PYTHON, "[(CALLS)]", ", "), speaks=False),
    "lfm2": Family(
        "lfm2", _template(_PYTHON, "<|tool_call_start|>[(CALLS)]<|tool_call_end|>", ", ")
    ),
    "mistral list": Family("mistral", _template(_NINE + _OBJECT, "[TOOL_CALLS][(CALLS)]", ", ")),
    "mistral named": Family(
        "mistral",
        _template("[TOOL_CALLS]NAME[ARGS]JSON", start="[THINK]THOUGHT[/THINK]SAID"),
        thinks=True,
    ),
    "mistral ids": Family(
        "mistral", _template(_NINE + "[TOOL_CALLS]NAME[CALL_ID]{{ c.id }}[ARGS]JSON")
    ),
    "deepseek v3": Family(
        "deepseek_v3",
        _template(
            "<｜tool▁call▁begin｜>{{ c.type }}<｜tool▁sep｜>NAME\n```json\n"
            "{{ '' + c.function.arguments }}\n```<｜tool▁call▁end｜>",
            _DEEPSEEK,
            "\n",
        ).partition("{% endfor %}")[2],  # it lists no tools
    ),
    "deepseek v3.1": Family(
        "deepseek_v31",
        _template("<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>JSON<｜tool▁call▁end｜>", _DEEPSEEK),
    ),
    "deepseek v3.2": Family(
        "deepseek_v32",
        _template(
            _DSML,
            "\n\n<｜DSML｜function_calls>\n(CALLS)</｜DSML｜function_calls>",
            start="<think>THOUGHT</think>SAID",
            begun="<think>",
        ),
        thinks=True,
    ),
    "deepseek v4": Family(
        "deepseek_v4", _template(_DSML, "\n\n<｜DSML｜tool_calls>\n(CALLS)</｜DSML｜tool_calls>")
    ),
    "deepseek v4.1": Family(
        "deepseek_v41",
        _template(_DSML, "\n\n<｜DSML｜calls>\n(CALLS)</｜DSML｜calls>").replace("ML｜", "ML｜ "),
    ),
    "glm 4.5": Family(
        "glm45",
        _template(
            "\n<tool_call>NAME\nEACH(<arg_key>KEY</arg_key>\n<arg_value>BARE</arg_value>\n)EACH"
            "</tool_call>",
            start="\n<think>THOUGHT</think>{% if m.content %}\nSAID{% endif %}",
        ),
        thinks=True,
    ),
    "glm 4.7": Family(
        "glm47",
        _template(
            "<tool_call>NAMEEACH(<arg_key>KEY</arg_key><arg_value>BARE</arg_value>)EACH</tool_call>",
            start="<think>THOUGHT</think>SAID",
            begun="<think>",
        ),
        thinks=True,
    ),
    "kimi": Family(
        "kimi_k2",
        _template(
            "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>JSON<|tool_call_end|>",
            "<|tool_calls_section_begin|>(CALLS)<|tool_calls_section_end|>",
            start="<think>THOUGHT</think>SAID",
        ),
        thinks=True,
    ),
    "minimax": Family(
        "minimax_m2",
        _template(
            '<invoke name="NAME">\nEACH(<parameter name="KEY">BARE</parameter>\n)EACH</invoke>\n',
            "\n<minimax:tool_call>\n(CALLS)</minimax:tool_call>",
            start=_THINKS,
            begun="<think>\n",
        ),
        thinks=True,
    ),
    "harmony": Family(
        "openai",
        _template(
            _ONE + " to=functions.NAME<|channel|>commentary json<|message|>JSON", start=_ANALYSIS
        )
        + "{# <|call|> <|return|> <|constrain|> #}",
        thinks=True,
        speaks=False,
        most_calls=1,
    ),
}


def tokenizer_for(template, has_tokens=True):
    """Its markers are special tokens, or else it spells them out."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    markers = sorted({*_TOKEN.findall(template)}) if has_tokens else []
    tokenizer.add_tokens([AddedToken(text, special=True, normalized=False) for text in markers])
    return tokenizer


class Model:
    """The text side of a server, for one template."""

    def __init__(self, template, has_tokens=True, settings=None):
        tokenizer = tokenizer_for(template, has_tokens)
        self.backend = tokenizer.backend_tokenizer
        self.template = ChatTemplate(tokenizer, settings)
        self.lexicon = LLTokenizer(self.backend.to_str(), eos_token=[EOS])
        self._convert = functools.cache(Converter(self.lexicon).convert)

    def encode(self, text):
        def run(backend, texts):
            return [backend.encode(each, add_special_tokens=False).ids for each in texts]

        return self.template.control_tokens.encode_escaped([text], run)[0]

    def prompt(self, messages, **fields):
        text, markup = self.template.render(Chat(messages=messages, **fields))
        return self.encode(text), markup

    def read(self, markup, ids, cuts=(), finish_reason="stop"):
        """The answer, and the chunks that it came in."""
        text, reader = Detokenizer(self.backend, [], self.template.markers), MarkupReader(markup)
        bounds, chunks = [0, *sorted(cuts), len(ids)], []
        for start, end in itertools.pairwise(bounds):
            chunks.append(Chunk(text="".join(map(text.push, ids[start:end])), token_ids=[]))
        last = chunks[-1]
        last.finish_reason, last.usage, last.route = finish_reason, "usage", "route"
        for chunk in chunks:
            reader.read(chunk)
        return join_chunks(chunks).choices[0], chunks

    def matcher(self, messages, structured=None, **fields):
        chat = Chat(messages=messages, **fields)
        markup = self.template.render(chat)[1]
        grammar = write_grammar(structured, chat, markup, self.template.markers)
        return compile_grammar(self.lexicon, self._convert(grammar))


def accepts(matcher, ids):
    """By its masks, as a worker would see it."""
    matcher = matcher.deep_copy()
    for token in ids:
        if not matcher.compute_logit_bias()[token]:
            return False
        matcher.consume_token(token)
    return matcher.is_accepting() and not matcher.is_error()


@functools.cache
def model_of(family, has_tokens=True):
    return Model(FAMILIES[family].template, has_tokens)
