"""However a request is run, it gives what one plain worker gives it alone."""

import asyncio

import pytest
import pytest_asyncio
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

from splitserve.core.errors import InvalidRequestError, StartupError
from support.checkpoints import byte_tokenizer, write_checkpoint
from support.clusters import Brake, cluster_of, random_prompt
from support.draft_heads import write_eagle3, write_medusa, write_with_mtp
from support.schemas import random_schema
from support.waiting import until

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.usefixtures("drafts_look_free", "unhurried_masks"),
]

LOOPING = {"logit_bias": {40: 12, 41: 12, 42: 11}, "ignore_eos": True}  # so that look-up is right
LIST = {"type": "array", "items": {"enum": ["alpha", "beta"]}, "minItems": 5, "maxItems": 5}
REQUESTS = [
    {"temperature": 0, **LOOPING},
    {"temperature": 0.3, "n": 4, **LOOPING},
    {
        "temperature": 0.8,
        "top_p": 0.9,
        "min_p": 0.05,
        "min_tokens": 20,
        "stop_token_ids": [*range(30)],
    },
    {"temperature": 0.2, "repetition_penalty": 1.2, "frequency_penalty": 0.1, **LOOPING},
    {"temperature": 0, "presence_penalty": 2, "logprobs": True, "top_logprobs": 2, "echo": True},
    {"structured_outputs": {"json": LIST}, "frequency_penalty": 0.2, "logprobs": True, "n": 2},
    {"structured_outputs": {"json": random_schema(5)}},
    {"structured_outputs": {"regex": "(abcdefg){4}STOP(abcdefg){3}"}, "stop": "gabcdefgS"},
    {"structured_outputs": {"regex": "(abcdefg){3}xx(abcdefg){3}"}, "stop": "xabcd"},
    {"use_beam_search": True, "n": 3, "max_tokens": 8},
    {"temperature": 0.3, "bad_words": ["II", "JIJ", "K"], "priority": 1, **LOOPING},
    {"temperature": 0.5, "allowed_token_ids": [40, 41, 42], "bad_words": ["II"], "priority": -1},
]


async def ask(cluster, index):
    # The first two are prompts of 4 and 3 blocks.
    prompt = random_prompt([64, 48][index] if index < 2 else 17 + 4 * index, index)
    options = {"seed": index, "max_tokens": 48} | REQUESTS[index]
    reply = await cluster.front.client.generate(prompt, **options)
    return reply.choices, reply.usage.completion_tokens


async def one_by_one(cluster):
    return [await ask(cluster, index) for index in range(len(REQUESTS))]


async def together(cluster):
    return await asyncio.gather(*(ask(cluster, index) for index in range(len(REQUESTS))))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def expected(tiny):
    async with cluster_of(tiny, ["colocated-0"]) as cluster:
        return await one_by_one(cluster)


@pytest.fixture(scope="module")
def methods(tiny, tmp_path_factory):
    """The draft model is the target with noise on its weights: often right, and often not."""
    folder = tmp_path_factory.mktemp("draft")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.01
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    methods = {"none": {}, "ngram": {"spec_method": "ngram"}, "model": {"spec_model": str(folder)}}
    for method, write in (("eagle3", write_eagle3), ("medusa", write_medusa)):
        write(head := tmp_path_factory.mktemp(method), tiny)
        methods[method] = {"spec_method": method, "spec_model": str(head)}
    return methods


def kept_drafts(host):
    return sum(kept * checks for kept, checks in enumerate(host.report().kept_drafts))


@pytest.mark.parametrize("method", ["none", "ngram", "model", "eagle3"])
@pytest.mark.parametrize("kv_blocks", [128, 7])
async def test_handed_off_batched_preempted_and_speculating(
    tiny, expected, methods, method, kv_blocks
):
    async with cluster_of(tiny, kv_blocks=kv_blocks, **methods[method]) as cluster:
        decode = cluster.workers["decode-0"]
        assert await together(cluster) == expected
        assert await one_by_one(cluster) == expected
        assert (
            decode.transfers.counters["transfers"]
            and not decode.transfers.counters["transfer_failures"]
        )
        assert bool(decode.engine.preemptions) == (kv_blocks == 7)
        assert (kept_drafts(decode) > 100) == (method != "none")
        await cluster.clean()


async def test_medusas_guesses_change_nothing(tiny, expected, methods):
    """Its heads see no bias or grammar, so random ones are seldom right."""
    async with cluster_of(tiny, **methods["medusa"]) as cluster:
        assert await together(cluster) == expected
        decode = cluster.workers["decode-0"]
        assert decode.transfers.counters["transfers"] and kept_drafts(decode)
        await cluster.clean()


async def test_a_hybrids_mtp_head_changes_nothing(tmp_path):
    write_with_mtp(tmp_path, "qwen3_next")
    some = (0, 2, 5, 7)

    async def tokens(cluster):
        answers = await asyncio.gather(*(ask(cluster, index) for index in some))
        return [[choice.token_ids for choice in choices] for choices, _ in answers]

    async with cluster_of(str(tmp_path), ["colocated-0"]) as cluster:
        plain = await tokens(cluster)
    async with cluster_of(str(tmp_path), spec_method="mtp", spec_tokens=3) as cluster:
        for _ in ("handed off", "from the prefix cache"):
            assert await tokens(cluster) == plain
        decode = cluster.workers["decode-0"]
        assert decode.transfers.counters["transfers"] and kept_drafts(decode) > 50
        await cluster.clean()


@pytest.mark.parametrize("method", ["ngram", "model", "eagle3"])
@pytest.mark.parametrize("speculating", ["prefill-0", "decode-0"])
async def test_speculation_on_one_side_only(tiny, expected, methods, method, speculating):
    async with cluster_of(tiny, []) as cluster:
        for name in ("prefill-0", "decode-0"):
            await cluster.add_worker(name, **methods[method] if name == speculating else {})
        cluster.front = await cluster.add_router()
        assert await together(cluster) == expected
        assert cluster.workers["decode-0"].transfers.counters["transfers"] >= len(REQUESTS)
        await cluster.clean()


@pytest.mark.parametrize("index", [1, 3, 4, 5, 9, 10, 11])
async def test_a_worker_that_stops_mid_answer_changes_nothing(tiny, expected, index):
    async with cluster_of(tiny, ["decode-0", "decode-1"]) as cluster:
        hosts = dict(cluster.workers)
        brakes = {name: Brake(host, after_steps=6) for name, host in hosts.items()}
        asked = asyncio.create_task(ask(cluster, index))
        (busy,) = await until(lambda: [n for n in hosts if hosts[n].engine.counters["steps"] == 6])
        (spare,) = hosts.keys() - {busy}
        brakes[spare].release()
        stopping = asyncio.create_task(cluster.stop_worker(busy))
        assert await asked == expected[index]
        brakes[busy].release()
        await stopping
        assert hosts[spare].engine.counters["steps"]
        await cluster.clean()


async def test_a_stop_string_inside_accepted_drafts_ends_the_answer_there(tiny):
    async with cluster_of(tiny, ["colocated-0"], spec_method="ngram") as cluster:
        text, host = "the quick brown fox jumps over the lazy dog", cluster.workers["colocated-0"]
        reply = await cluster.front.client.generate(
            f"{text}. {text[:20]}", structured_outputs={"choice": [text[20:]]}, stop="mps"
        )
        assert (reply.text, reply.finish_reason, reply.usage.completion_tokens) == ("ju", "stop", 5)
        await cluster.idle()
        assert host.report().kept_drafts[8]

        async def exported():
            families = text_string_to_metric_families(
                (await cluster.front.http.get("/metrics")).text
            )
            values = {s.name: s.value for family in families for s in family.samples}
            return values.get("splitserve_worker_accepted_draft_tokens_sum") == kept_drafts(host)

        await until(exported)


async def test_a_draft_that_leads_a_grammar_into_a_dead_end_still_fails_its_request(tiny):
    async with cluster_of(tiny, ["colocated-0"], spec_method="ngram") as cluster:
        form = {"grammar": 'start: "xyzab" endless\nendless: endless "d"'}
        with pytest.raises(InvalidRequestError, match="the grammar cannot go on"):
            await cluster.front.client.generate(
                "0123xyzab!! 0123", structured_outputs=form, max_tokens=6
            )
        assert cluster.workers["colocated-0"].report().counters["draft_tokens"]


@pytest.mark.parametrize(
    ("draft", "settings"),
    [
        ({"max_position_embeddings": 32}, {}),
        ({"vocab_size": 200, "bos_token_id": 0, "eos_token_id": 0}, {}),
        ({"vocab_size": 400}, {"max_num_batched_tokens": 3}),
    ],
)
async def test_a_draft_model_of_other_sizes_changes_nothing(
    tiny, expected, tmp_path, draft, settings
):
    folder = str(write_checkpoint(tmp_path, **draft))
    async with cluster_of(tiny, ["colocated-0"], spec_model=folder, **settings) as cluster:
        assert await one_by_one(cluster) == expected
        assert cluster.workers["colocated-0"].report().counters["draft_tokens"]


async def test_a_draft_model_with_other_token_ids_is_refused(tiny, tmp_path):
    write_checkpoint(tmp_path)
    file = tmp_path / "tokenizer.json"
    file.write_text(file.read_text().replace('"a":', '"?!":').replace('"b":', '"a":'))
    with pytest.raises(StartupError, match="numbers its tokens differently"):
        async with cluster_of(tiny, spec_model=str(tmp_path)):
            pass
