import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

QUESTION = "What is the capital of France?"
CHAT = {"model": "any", "messages": [{"role": "user", "content": QUESTION}], "temperature": 0}
RESPONSE = {"model": "any", "input": QUESTION, "temperature": 0}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]


class Answer(pydantic.BaseModel):
    place: Place
    sure: bool | None


@pytest.fixture(scope="module")
def client(daemon):
    return openai.OpenAI(base_url=f"{daemon.url}/v1", api_key="unused", max_retries=0)


def test_models(client):
    [model] = client.models.list().data
    assert client.models.retrieve(model.id).id == "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_a_stream_adds_up_to_the_whole_reply(client):
    options = CHAT | {"max_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as it:
        streamed = it.get_final_completion()
    assert "Paris" in whole.choices[0].message.content
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].logprobs.content == whole.choices[0].logprobs.content
    assert streamed.usage.completion_tokens == len(whole.choices[0].logprobs.content)


def test_choices_differ_and_repeat(client):
    options = CHAT | {"n": 3, "seed": 11, "temperature": 2, "max_tokens": 6}
    first, again = (client.chat.completions.create(**options).choices for _ in range(2))
    assert len({choice.message.content for choice in first}) == 3
    assert first == again


def test_parse(client):
    reply = client.chat.completions.parse(**CHAT, response_format=Answer)
    assert reply.choices[0].message.parsed.place.city == "Paris"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "f"}}])
def test_a_tool_is_called_and_its_result_is_read(client, weather, choice):
    options = CHAT | {
        "tools": [{"type": "function", "function": {"name": "f", "parameters": weather}}]
    }
    with client.chat.completions.stream(**options, tool_choice=choice, max_tokens=200) as stream:
        [called] = stream.get_final_completion().choices
    call = called.message.tool_calls[0]
    assert (called.finish_reason, call.function.name) == ("tool_calls", "f")
    jsonschema.validate(json.loads(call.function.arguments), weather)

    result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    options["messages"] = [*CHAT["messages"], called.message.model_dump(), result]
    assert client.chat.completions.create(**options, max_tokens=2).usage.completion_tokens == 2


def test_echo_scores_every_prompt_even_from_the_cache(client):
    prompts = [f"The capital of France is {city}" for city in ["Paris", "Lima"]]
    options = {"model": "any", "prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": 1}
    (right, wrong), again = (client.completions.create(**options).choices for _ in range(2))
    assert [right.text, wrong.text] == prompts
    assert right.logprobs.token_logprobs[0] is None
    assert right.logprobs.token_logprobs[5] > wrong.logprobs.token_logprobs[5] + 3
    assert [right, wrong] == again


def test_responses(client):
    whole = client.responses.create(**RESPONSE)
    with client.responses.stream(**RESPONSE) as stream:
        assert stream.get_final_response().output_text == whole.output_text
    assert "Paris" in whole.output_text
    assert (
        client.responses.parse(**RESPONSE, text_format=Answer).output_parsed.place.city == "Paris"
    )


def test_responses_call_tools(client, weather):
    options = RESPONSE | {"tools": [{"type": "function", "name": "f", "parameters": weather}]}
    with client.responses.stream(**options, tool_choice={"type": "function", "name": "f"}) as it:
        [call] = it.get_final_response().output
    jsonschema.validate(json.loads(call.arguments), weather)

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    options["input"] = [*CHAT["messages"], call.model_dump(), result]
    assert client.responses.create(**options, max_output_tokens=2).usage.output_tokens == 2


def test_refusals_name_their_field(client):
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        client.completions.create(model="any", prompt=[5] * 2000, stream=True)
    schema = {"name": "x", "schema": {"type": "string", "pattern": r"(a)\1"}}
    with pytest.raises(openai.BadRequestError, match=r"\$\.pattern") as refusal:
        client.chat.completions.create(
            **CHAT, response_format={"type": "json_schema", "json_schema": schema}
        )
    assert refusal.value.param.startswith("response_format")
