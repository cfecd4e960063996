"""Streams from splitserve's gRPC API."""

from dataclasses import dataclass

import grpc

from splitserve.loadtest.load.outline import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.target import (
    Clock,
    RequestFailedError,
    Target,
    authorization,
    check_whole,
)
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub


@dataclass
class GrpcTarget(Target):
    """Streams from splitserve's gRPC API."""

    channel: grpc.aio.Channel

    def __post_init__(self) -> None:
        self._stub = InferenceStub(self.channel)

    async def generate(self, request: PlannedRequest, record: Record, clock: Clock) -> str:
        sampling = pb.Sampling(
            max_tokens=request.output_tokens,
            temperature=float(request.choices > 1),
            ignore_eos=True,
            n=request.choices,
            prompt_cache_key=request.cache_key or None,
        )
        prompt = {"messages" if request.is_chat else "token_ids": request.prompt}
        call = self._stub.Generate(
            pb.GenerateRequest(sampling=sampling, **prompt),  # type: ignore[arg-type]
            metadata=tuple(authorization(self.api_keys, request.tenant).items()),
        )
        texts, finish_reasons = [], []
        try:
            async for response in call:
                tokens = len(response.token_ids)
                record.output_tokens += tokens
                if tokens and not response.index:
                    record.chunk_s.append(clock())
                    record.chunk_tokens.append(tokens)
                    texts.append(response.text)
                if response.finish_reason:
                    finish_reasons.append(response.finish_reason)
                if response.HasField("usage"):
                    record.prompt_tokens = response.usage.prompt_tokens
                    record.cached_tokens = response.usage.prompt_tokens_details.cached_tokens
        except grpc.aio.AioRpcError as error:
            raise RequestFailedError(f"{error.code().name}: {error.details()}") from None
        finally:
            call.cancel()
        check_whole(request, finish_reasons, record.output_tokens)
        return "".join(texts)
