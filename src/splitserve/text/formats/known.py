# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)
"""The formats of tool calls and of reasoning. To add one, describe it here and list it below."""

from dataclasses import replace

from splitserve.text.formats.layout import MARKER, ArgumentFormat, CallFormat, ReasoningFormat

_OBJECT = '{"name": "$name", "arguments": $arguments}'
_OBJECT_HEADS = tuple(
    f'{{{kind}"name": "$name", "{key}": '
    for kind in ("", '"type": "function", ')
    for key in ("arguments", "parameters")
)
_LLAMA_TOKENS = ("<|python_tag|>", "<|python_start|>", "<|python_end|>")

HERMES = CallFormat(
    names=("hermes", "qwen3_json"),
    signs=("<tool_call>",),
    call=f"<tool_call>\n{_OBJECT}\n</tool_call>",
    misspelt_heads=_OBJECT_HEADS,
    separator="\n",
)
SMOLLM2 = CallFormat(
    names=("smollm2",),
    signs=("<tool_call>[",),
    reply="<tool_call>[$calls]</tool_call>",
    call=_OBJECT,
    misspelt_heads=_OBJECT_HEADS,
    separator=", ",
)
QWEN_XML = CallFormat(
    names=("qwen3_xml", "qwen3_coder"),
    signs=("<tool_call>", "<function=", "<parameter="),
    call="<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
    separator="\n",
    arguments=ArgumentFormat("<parameter=$key>\n$value\n</parameter>\n"),
)
LLAMA3 = CallFormat(
    names=("llama3", "llama3_json", "llama4_json"),
    signs=("ipython",),
    call='{"name": "$name", "parameters": $arguments}',
    misspelt_heads=_OBJECT_HEADS,
    separator=None,
    ignored_tokens=_LLAMA_TOKENS,
)
PYTHONIC = CallFormat(
    names=("pythonic", "llama4_pythonic"),
    signs=("[probe(",),  # of the call that `template_traits` has a template write
    reply="[$calls]",
    call="$name($arguments)",
    separator=", ",
    arguments=ArgumentFormat("$key=$value", separator=", ", is_python=True),
    ignored_tokens=_LLAMA_TOKENS,
)
LFM2 = replace(
    PYTHONIC,
    names=("lfm2",),
    signs=("<|tool_call_start|>[",),
    reply="<|tool_call_start|>[$calls]<|tool_call_end|>",
    ignored_tokens=(),
)

_MISTRAL_HEADS = (*_OBJECT_HEADS, "$name[CALL_ID]$id[ARGS]", "$name[ARGS]", "$name")
MISTRAL_LIST = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]",),
    reply="[TOOL_CALLS] [$calls]",
    call='{"name": "$name", "arguments": $arguments, "id": "$id"}',
    other_calls=(_OBJECT,),
    misspelt_heads=_MISTRAL_HEADS,
    separator=", ",
    ids="short",
)
MISTRAL_NAMED = CallFormat(
    names=("mistral",),
    signs=("[TOOL_CALLS]", "[ARGS]"),
    call="[TOOL_CALLS]$name[ARGS]$arguments",
    misspelt_heads=_MISTRAL_HEADS,
    ids="short",
)
MISTRAL_WITH_IDS = replace(
    MISTRAL_NAMED,
    signs=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    call="[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
    other_calls=(MISTRAL_NAMED.call,),
)

DEEPSEEK_V3 = CallFormat(
    names=("deepseek_v3",),
    signs=("<｜tool▁calls▁begin｜>", "```json"),
    reply="<｜tool▁calls▁begin｜>$calls<｜tool▁calls▁end｜>",
    call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n"
    "```json\n$arguments\n```<｜tool▁call▁end｜>",
    separator="\n",
)
DEEPSEEK_V31 = CallFormat(
    names=("deepseek_v31",),
    signs=("<｜tool▁calls▁begin｜>",),
    reply=DEEPSEEK_V3.reply,
    call="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
)


def _dsml(name: str, block: str, invoke: str, parameter: str) -> CallFormat:
    """Its versions differ only in the names of their tags."""
    block, invoke, parameter = (f"｜DSML｜{tag}" for tag in (block, invoke, parameter))
    return CallFormat(
        names=(name,),
        signs=(f"<{block}>",),
        reply=f"\n\n<{block}>\n$calls</{block}>",
        call=f'<{invoke} name="$name">\n$arguments</{invoke}>\n',
        other_calls=(f'<{invoke} name="$name">\n$arguments\n</{invoke}>\n',),
        arguments=ArgumentFormat(
            f'<{parameter} name="$key" string="true">$value</{parameter}>\n',
            f'<{parameter} name="$key" string="false">$value</{parameter}>\n',
        ),
    )


DEEPSEEK_V32 = _dsml("deepseek_v32", "function_calls", "invoke", "parameter")
DEEPSEEK_V4 = _dsml("deepseek_v4", "tool_calls", "invoke", "parameter")
DEEPSEEK_V41 = _dsml("deepseek_v41", " calls", " invoke", " parameter")

# vLLM reads both under either name, so the template has the last word.
GLM45 = CallFormat(
    names=("glm45", "glm47"),
    signs=("<tool_call>", "</arg_key>\n"),
    reply="\n$calls",
    call="<tool_call>$name\n$arguments</tool_call>",
    separator="\n",
    arguments=ArgumentFormat("<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n"),
)
GLM47 = CallFormat(
    names=("glm47", "glm45"),
    signs=("<tool_call>", "</arg_key><arg_value>"),
    call="<tool_call>$name$arguments</tool_call>",
    arguments=ArgumentFormat("<arg_key>$key</arg_key><arg_value>$value</arg_value>"),
)
KIMI_K2 = CallFormat(
    names=("kimi_k2",),
    signs=("<|tool_calls_section_begin|>",),
    reply="<|tool_calls_section_begin|>$calls<|tool_calls_section_end|>",
    call="<|tool_call_begin|>functions.$name:$index"
    "<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
    misspelt_heads=("<|tool_call_begin|>$name:$index<|tool_call_argument_begin|>",),
    ids="numbered",
)
MINIMAX_M2 = CallFormat(
    names=("minimax_m2",),
    signs=("<minimax:tool_call>",),
    reply="\n<minimax:tool_call>\n$calls</minimax:tool_call>",
    call='<invoke name="$name">\n$arguments</invoke>\n',
    arguments=ArgumentFormat('<parameter name="$key">$value</parameter>\n'),
)
HARMONY = CallFormat(
    names=("openai",),
    signs=("<|channel|>commentary", "<|call|>"),
    call=" to=functions.$name<|channel|>commentary json<|message|>$arguments",
    other_calls=(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        " to=functions.$name<|channel|>commentary <|constrain|>json<|message|>$arguments",
    ),
    separator=None,
    end_tokens=("<|call|>", "<|return|>"),
)

# The first whose signs a template shows is that template's format.
CALL_FORMATS = (
    HARMONY,
    KIMI_K2,
    MINIMAX_M2,
    DEEPSEEK_V32,
    DEEPSEEK_V4,
    DEEPSEEK_V41,
    DEEPSEEK_V3,
    DEEPSEEK_V31,
    QWEN_XML,
    GLM47,
    GLM45,
    SMOLLM2,
    HERMES,
    MISTRAL_WITH_IDS,
    MISTRAL_NAMED,
    MISTRAL_LIST,
    LFM2,
    PYTHONIC,
    LLAMA3,
)

THINK_TAGS = ReasoningFormat(
    names=(
        *("deepseek_r1", "deepseek_v3", "deepseek_v4", "deepseek_v41", "glm45", "glm47"),
        *("kimi_k2", "minimax_m2", "nemotron_v3", "olmo3", "qwen3", "step3", "step3p5"),
    ),
    signs=("<think>", "</think>"),
    opener="<think>",
    closer="</think>",
)
MISTRAL_THINK = ReasoningFormat(
    names=("mistral",), signs=("[THINK]",), opener="[THINK]", closer="[/THINK]"
)
HARMONY_CHANNELS = ReasoningFormat(
    names=("openai_gptoss",),
    signs=("<|channel|>analysis",),
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)
REASONING_FORMATS = (HARMONY_CHANNELS, MISTRAL_THINK, THINK_TAGS)

# Those of any format. Where a tokenizer has a token for one, a client's text cannot write it.
MARKERS = frozenset(
    marker for each in (*CALL_FORMATS, *REASONING_FORMATS) for marker in MARKER.findall(each.text)
) | {"｜DSML｜", "<tool_response>", "</tool_response>"}


def call_format(shown: str, name: str = "auto") -> CallFormat | None:
    """Of a template, given what it has and writes. A name leaves it only a choice of versions."""
    named = [each for each in CALL_FORMATS if name in ("auto", *each.names)]
    for each in named:
        if all(sign in shown for sign in each.signs):
            return each
    if name == "auto":
        return None
    return next((each for each in reversed(named) if each.names[0] == name), named[0])


def reasoning_format(shown: str, name: str = "auto") -> ReasoningFormat | None:
    for each in REASONING_FORMATS:
        if name in each.names or (name == "auto" and any(sign in shown for sign in each.signs)):
            return each
    return None
