"""One tool loop in each client, written as its users would. Only the URL is splitserve's.

Each takes an `Agent`, and gives the final answer. Call `import_clients` first.
"""

import importlib
import json
from dataclasses import dataclass, field

QUESTION = "What is the weather in Paris?"
TEMPERATURE = "23"
MAX_TURNS = 4
MAX_TOKENS = 96
# Nothing may leave this machine: no traces, no list of prices, no tokenizer.
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "ANTHROPIC_OPEN_TELEMETRY": "false",
    "LITELLM_MODE": "PRODUCTION",  # or it reads any .env file that it finds
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
}
_PACKAGES = ("agents", "anthropic", "langchain.agents", "langchain_anthropic", "langchain_openai")
_CITY = {"type": "string", "description": "The name of the city"}
_SCHEMA = {"type": "object", "properties": {"city": _CITY}, "required": ["city"]}
_TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
_FUNCTION = _TOOL | {"parameters": _SCHEMA}
_ASK = {"role": "user", "content": QUESTION}


def import_clients():
    """It takes seconds, which would stall a cluster that runs in this process."""
    for name in _PACKAGES:
        importlib.import_module(name)
    litellm = importlib.import_module("litellm")
    litellm.disable_hf_tokenizer_download = True


@dataclass
class Agent:
    url: str
    model: str
    streams: bool
    sampling: dict  # a temperature, or nothing
    key: str = "unused"
    asked_cities: list = field(default_factory=list)

    @property
    def openai(self):
        return {"base_url": f"{self.url}/v1", "api_key": self.key}

    @property
    def tool(self):
        def get_weather(city: str) -> str:
            """Get the current weather in a city."""
            self.asked_cities.append(city)
            return f"{TEMPERATURE} degrees and sunny"

        return get_weather


async def openai_chat(agent):
    import openai

    messages = [_ASK]
    ask = {"model": agent.model, "tools": [{"type": "function", "function": _FUNCTION}]}
    ask |= {"messages": messages, "max_tokens": MAX_TOKENS, **agent.sampling}
    async with openai.AsyncOpenAI(**agent.openai) as api:
        for _ in range(MAX_TURNS):
            if agent.streams:
                async with api.chat.completions.stream(**ask) as stream:
                    reply = await stream.get_final_completion()
            else:
                reply = await api.chat.completions.create(**ask)
            if not _answer_calls(agent, reply.choices[0].message, messages):
                return reply.choices[0].message.content
    raise AssertionError(f"no answer: {messages}")


async def openai_responses(agent):
    import openai

    ask = {"model": agent.model, "tools": [{"type": "function", **_FUNCTION}]}
    ask |= {"input": QUESTION, "max_output_tokens": MAX_TOKENS, **agent.sampling}
    async with openai.AsyncOpenAI(**agent.openai) as api:
        for _ in range(MAX_TURNS):
            if agent.streams:
                async with api.responses.stream(**ask) as stream:
                    reply = await stream.get_final_response()
            else:
                reply = await api.responses.create(**ask)
            results = [
                {
                    "type": "function_call_output",
                    "call_id": item.call_id,
                    "output": agent.tool(**json.loads(item.arguments)),
                }
                for item in reply.output
                if item.type == "function_call"
            ]
            if not results:
                return reply.output_text
            ask |= {"previous_response_id": reply.id, "input": results}
    raise AssertionError(f"no answer: {reply.output}")


async def anthropic_messages(agent):
    import anthropic

    messages = [_ASK]
    ask = {"model": agent.model, "tools": [_TOOL | {"input_schema": _SCHEMA}]}
    ask |= {"messages": messages, "max_tokens": MAX_TOKENS, "extra_body": agent.sampling}
    async with anthropic.AsyncAnthropic(base_url=agent.url, api_key=agent.key) as api:
        for _ in range(MAX_TURNS):
            if agent.streams:
                async with api.messages.stream(**ask) as stream:
                    reply = await stream.get_final_message()
            else:
                reply = await api.messages.create(**ask)
            if reply.stop_reason != "tool_use":
                return "".join(block.text for block in reply.content if block.type == "text")
            results = [
                {"type": "tool_result", "tool_use_id": use.id, "content": agent.tool(**use.input)}
                for use in reply.content
                if use.type == "tool_use"
            ]
            messages.append({"role": "assistant", "content": reply.content})
            messages.append({"role": "user", "content": results})
    raise AssertionError(f"no answer: {messages}")


async def agents_sdk(agent):
    """With its default model class, which speaks Responses."""
    import agents
    import openai

    assistant = agents.Agent(
        name="Assistant",
        model=agent.model,
        tools=[agents.function_tool(agent.tool)],
        model_settings=agents.ModelSettings(max_tokens=MAX_TOKENS, **agent.sampling),
    )
    async with openai.AsyncOpenAI(**agent.openai) as api:
        config = agents.RunConfig(model_provider=agents.OpenAIProvider(openai_client=api))
        options = {"run_config": config, "max_turns": MAX_TURNS}
        if not agent.streams:
            return (await agents.Runner.run(assistant, QUESTION, **options)).final_output
        result = agents.Runner.run_streamed(assistant, QUESTION, **options)
        events = [event.type async for event in result.stream_events()]
        assert "raw_response_event" in events
        return result.final_output


async def langchain_openai(agent):
    from langchain_openai import ChatOpenAI

    return await _langchain(agent, ChatOpenAI, **agent.openai)


async def langchain_anthropic(agent):
    from langchain_anthropic import ChatAnthropic

    return await _langchain(agent, ChatAnthropic, base_url=agent.url, api_key=agent.key)


async def litellm_openai(agent):
    return await _litellm(agent, "openai", f"{agent.url}/v1")


async def litellm_anthropic(agent):
    return await _litellm(agent, "anthropic", agent.url)


async def _langchain(agent, chat_class, **address):
    from langchain.agents import create_agent

    options = {"max_tokens": MAX_TOKENS, "streaming": agent.streams, **agent.sampling}
    graph = create_agent(chat_class(model=agent.model, **address, **options), [agent.tool])
    state = await graph.ainvoke({"messages": [_ASK]}, {"recursion_limit": 2 * MAX_TURNS})
    return state["messages"][-1].text


async def _litellm(agent, provider, url):
    import litellm

    messages = [_ASK]
    ask = {"model": f"{provider}/{agent.model}", "api_base": url, "api_key": agent.key}
    ask |= {"tools": [{"type": "function", "function": _FUNCTION}], "stream": agent.streams}
    for _ in range(MAX_TURNS):
        reply = await litellm.acompletion(
            messages=messages, max_tokens=MAX_TOKENS, **ask, **agent.sampling
        )
        if agent.streams:
            reply = litellm.stream_chunk_builder([chunk async for chunk in reply])
        if not _answer_calls(agent, reply.choices[0].message, messages):
            return reply.choices[0].message.content
    raise AssertionError(f"no answer: {messages}")


def _answer_calls(agent, message, messages):
    """Adds a Chat Completions message and its calls' results. False if it has no calls."""
    messages.append(message)
    for call in message.tool_calls or ():
        result = agent.tool(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return bool(message.tool_calls)


LOOPS = (
    openai_chat,
    openai_responses,
    anthropic_messages,
    agents_sdk,
    langchain_openai,
    langchain_anthropic,
    litellm_openai,
    litellm_anthropic,
)
