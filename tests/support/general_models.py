"""Runs a checkpoint on the general path in this process, with a thread for each rank."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from splitserve.backends.made_up import Chunk, blocks_needed, made_up_batch
from splitserve.backends.torch.step import TorchStep
from splitserve.engine.ranks import Ranks
from splitserve.engine.runner import RunnerOptions
from splitserve.models.description import describe
from splitserve.models.general.loading import load_model
from splitserve.models.weights import SafetensorsWeights
from splitserve.worker.model_check import check_model

CPU = torch.device("cpu")


def thread_ranks(count):
    barrier, parts = threading.Barrier(count, timeout=10), [None] * count

    def ranks(index):
        def all_reduce(tensor):
            assert tensor.dtype == torch.float32 and tensor.is_contiguous()
            parts[index] = tensor.clone()
            barrier.wait()
            total = sum(parts)
            barrier.wait()
            tensor.copy_(total)

        return Ranks(index, count, all_reduce)

    return [ranks(index) for index in range(count)]


class GeneralRanks:
    def __init__(self, folder, ranks=1, dtype=torch.float32, max_model_len=None, **settings):
        self.spec = spec = describe(folder, model_impl="transformers", **settings)
        sizes = {"block_size": 8, "max_num_seqs": 2, "max_num_batched_tokens": 256}
        sizes["max_model_len"] = spec.context_tokens(max_model_len)
        self.options = [RunnerOptions(dtype=dtype, ranks=r, **sizes) for r in thread_ranks(ranks)]
        self.models = []
        for options in self.options:
            stored = SafetensorsWeights(folder, spec.quantisation)
            model, text = load_model(spec, stored, dtype, CPU, options.ranks, options.max_model_len)
            if not self.models:
                text.refuse_unread()
            self.models.append(model)

    def check(self):
        self._together(lambda model, options: check_model(model, self.spec, options, CPU))

    def logits(self, tokens, chunk=17):
        """Of every token: in chunks and then singly, each step beside another sequence's tokens."""
        singles = range(max(len(tokens) - 3, 1), len(tokens) + 1)
        ends = [*range(chunk, singles[0], chunk), *singles]

        @torch.inference_mode()
        def run(model, options):
            plan = self.spec.cache_plan(8, options.kv_value_bytes, options.ranks.count)
            blocks = blocks_needed(plan.layout, len(tokens))
            pool = torch.full((2 * blocks, plan.layout.block_bytes), 255, dtype=torch.uint8)
            found = []
            for step, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
                other = Chunk([7], step, range(blocks, 2 * blocks), samples=0)
                own = Chunk(tokens[start:end], start, range(blocks), samples=end - start)
                batch = made_up_batch(plan.layout, [other, own])
                found.append(model(TorchStep(batch, plan, pool, options)))
            return None if options.ranks.index else torch.cat(found).float()

        return self._together(run)

    def _together(self, job):
        with ThreadPoolExecutor(len(self.models)) as threads:
            first, *_ = threads.map(job, self.models, self.options)  # raises any rank's error
        return first
