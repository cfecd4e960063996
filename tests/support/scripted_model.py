"""A tiny checkpoint that writes given replies, at any temperature and with no grammar.

Its layers add nothing, so each token decides the next. A reply is a chain of tokens of its own.
The chat template begins the chain: it ends the prompt with the cue of the first reply whose key is
in the last message. With no such reply, the model writes nothing.
"""

import itertools
import json
import string

import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers

from support.checkpoints import SHAPE, byte_tokenizer

CUES = string.ascii_uppercase  # a prompt that ends in one gets the reply of that number
_PIECE_CHARS = 7
_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function | tojson }}\n{% endfor %}"
    "{% if reasoning_effort %}effort {{ reasoning_effort }}\n{% endif %}"
    "{% for m in messages %}{{ m.role }}: "
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: "
    "{% if enable_thinking is false %}<think></think>{% endif %}CUE{% endif %}"
)


def call_text(name, arguments):
    """`arguments` is the text that the model is to write, JSON or not."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def write_scripted_checkpoint(folder, replies, max_model_len=2048):
    """`replies` maps a key to its reply."""
    tokenizer = byte_tokenizer()
    described = json.loads(tokenizer.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= tokenizer.get_added_vocab()
    following = {}
    for cue, reply in zip(CUES, replies.values(), strict=False):
        following |= itertools.pairwise([vocabulary[cue], *_add_tokens(vocabulary, reply)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(described)),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=_template(replies),
    )
    tokenizer.save_pretrained(folder)
    _model(following, len(vocabulary), tokenizer.eos_token_id, max_model_len).save_pretrained(
        folder
    )
    return folder


def _template(replies):
    cases = "".join(
        f"{{% elif {key!r} in messages[-1].content %}}{cue}"
        for key, cue in zip(replies, CUES[: len(replies)], strict=True)
    )
    return _TEMPLATE.replace("CUE", f"{{% if false %}}{cases}{{% endif %}}")


def _add_tokens(vocabulary, reply):
    """Cuts the reply into tokens that are new, and gives their ids."""
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((rest, _),) = byte_level.pre_tokenize_str(reply)
    pieces = []
    while rest:
        sizes = range(min(_PIECE_CHARS, len(rest)), len(rest) + 1)
        size = next((n for n in sizes if rest[:n] not in {*vocabulary, *pieces}), None)
        pieces.append(rest[:size] if size else pieces.pop() + rest)
        rest = rest[size:] if size else ""
    assert not vocabulary.keys() & pieces
    return [vocabulary.setdefault(piece, len(vocabulary)) for piece in pieces]


def _model(following, vocab_size, end_id, max_model_len):
    """Each token in `following` has a dimension of its own. The others share the first."""
    shape = {"vocab_size": vocab_size, "hidden_size": 64 * (len(following) // 64 + 1)}
    shape |= {"head_dim": 16, "num_hidden_layers": 1, "max_position_embeddings": max_model_len}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE | shape))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(parameter.dim() == 1)
        embedding, head = model.model.embed_tokens.weight, model.lm_head.weight
        embedding[:, 0], head[end_id, 0] = 1, 8
        for dimension, (token, successor) in enumerate(following.items(), 1):
            embedding[token, 0], embedding[token, dimension], head[successor, dimension] = 0, 1, 8
    return model
