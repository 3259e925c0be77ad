from typing import Literal

import anthropic
import jsonschema
import pydantic
import pytest

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
ASK = {"model": "any", "messages": MESSAGES, "max_tokens": 80, "extra_body": {"temperature": 0}}


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Lima"]


@pytest.fixture(scope="module")
def client(daemon):
    return anthropic.Anthropic(base_url=daemon.url, api_key="unused", max_retries=0)


def test_a_stream_adds_up_to_the_whole_reply(client):
    whole = client.messages.create(**ASK)
    with client.messages.stream(**ASK) as stream:
        streamed = stream.get_final_message()
    assert "Paris" in whole.content[0].text
    assert (streamed.content[0].text, streamed.stop_reason) == (whole.content[0].text, "end_turn")
    counted = client.messages.count_tokens(model="any", messages=MESSAGES).input_tokens
    for usage in [whole.usage, streamed.usage]:
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
        assert usage.output_tokens == whole.usage.output_tokens > 0


def test_a_stop_sequence_is_reported(client):
    reply = client.messages.create(**ASK, stop_sequences=["Paris"])
    assert (reply.stop_reason, reply.stop_sequence) == ("stop_sequence", "Paris")


def test_a_last_turn_of_the_assistant_is_continued(client):
    begun = {"role": "assistant", "content": "The capital of France is"}
    reply = client.messages.create(**ASK | {"messages": [*MESSAGES, begun]})
    assert reply.content[0].text.startswith(" Paris")


def test_parse(client):
    assert client.messages.parse(**ASK, output_format=Place).parsed_output.city == "Paris"


def test_a_tool_is_called_and_its_result_is_read(client, weather):
    options = ASK | {"tools": [{"name": "f", "input_schema": weather}]}
    with client.messages.stream(**options, tool_choice={"type": "tool", "name": "f"}) as stream:
        called = stream.get_final_message()
    [call] = called.content
    assert (called.stop_reason, call.name) == ("tool_use", "f")
    jsonschema.validate(call.input, weather)

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    options |= {"messages": MESSAGES + turns, "max_tokens": 2}
    assert client.messages.create(**options).stop_reason == "max_tokens"


def test_an_overflow_is_a_bad_request(client):
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
        client.messages.create(**ASK, system="word " * 2000)
    assert refusal.value.body["type"] == "error"
