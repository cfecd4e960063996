"""Streams from splitserve's gRPC API."""

from collections.abc import Sequence

import grpc

from splitserve.loadtest.plan import PlannedRequest
from splitserve.loadtest.record import Record
from splitserve.loadtest.targets.inspection import Inspector
from splitserve.loadtest.targets.target import (
    Clock,
    RequestFailedError,
    ServerInfo,
    authorization,
    check_whole,
    without_keys,
)
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.inference_pb2_grpc import InferenceStub


class GrpcTarget:
    def __init__(
        self,
        channel: grpc.aio.Channel,
        api_keys: Sequence[str],
        inspector: Inspector | None,
        info: ServerInfo,
    ) -> None:
        self.info = info
        self._stub = InferenceStub(channel)
        self._api_keys = api_keys
        self._inspector = inspector

    async def generate(self, request: PlannedRequest, record: Record, clock: Clock) -> str:
        sampling = pb.Sampling(
            max_tokens=request.output_tokens,
            temperature=float(request.choices > 1),
            ignore_eos=True,
            n=request.choices,
        )
        prompt = {"messages" if request.is_chat else "token_ids": request.prompt}
        call = self._stub.Generate(
            pb.GenerateRequest(sampling=sampling, **prompt),  # type: ignore[arg-type]
            metadata=tuple(authorization(self._api_keys, request.tenant).items()),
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
            cause = f"{error.code().name}: {error.details()}"
            raise RequestFailedError(without_keys(cause, self._api_keys)) from None
        finally:
            call.cancel()
        check_whole(request, finish_reasons, record.output_tokens)
        return "".join(texts)

    async def gauges(self) -> dict[str, float]:
        return await self._inspector.gauges() if self._inspector else {}
