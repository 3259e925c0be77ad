"""A client that knows only proto/."""

import importlib
import json
import sys
from pathlib import Path

import grpc
import jsonschema
import pytest
from grpc_tools import protoc

PROTO = Path(__file__).parents[2] / "proto/slabserve/v1"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def types(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated")
    outputs = [f"--python_out={folder}", f"--grpc_python_out={folder}"]
    assert protoc.main(["protoc", f"-I{PROTO}", *outputs, "inference.proto"]) == 0
    sys.path.append(str(folder))
    return importlib.import_module("inference_pb2")


@pytest.fixture(scope="module")
def stub(daemon, types):
    with grpc.insecure_channel(daemon.grpc, [("grpc.enable_http_proxy", 0)]) as channel:
        yield importlib.import_module("inference_pb2_grpc").InferenceStub(channel)


def test_a_stream_adds_up_to_the_whole_reply(stub, types):
    request = types.GenerateRequest(messages=MESSAGES, max_tokens=12, sampling={"temperature": 0})
    whole, chunks = stub.Generate(request), list(stub.GenerateStream(request))
    assert "Paris" in whole.text
    assert "".join(chunk.text for chunk in chunks) == whole.text
    assert chunks[-1].usage.completion_tokens == len(whole.token_ids)


def test_text_survives_tokenising(stub, types):
    ids = stub.Tokenize(types.TokenizeRequest(text="A 🦊 語")).token_ids
    assert stub.Detokenize(types.DetokenizeRequest(token_ids=ids)).text == "A 🦊 語"
    assert max(ids) < stub.GetModel(types.GetModelRequest()).vocab_size


def test_a_named_tool_is_called(stub, types, weather):
    tools = [{"name": "f", "parameters": json.dumps(weather)}]
    reply = stub.Generate(types.GenerateRequest(messages=MESSAGES, tools=tools, tool_name="f"))
    assert reply.finish_reason == "tool_calls"
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), weather)


def test_status_codes(stub, types):
    def code(timeout, **fields):
        with pytest.raises(grpc.RpcError) as error:
            stub.Generate(types.GenerateRequest(**fields), timeout=timeout)
        return error.value.code()

    assert code(None, prompt="a", regex="(") == grpc.StatusCode.INVALID_ARGUMENT
    assert code(0.05, prompt="a", ignore_eos=True) == grpc.StatusCode.DEADLINE_EXCEEDED


def test_a_stream_can_be_cancelled(stub, types):
    stream = stub.GenerateStream(types.GenerateRequest(prompt="a", ignore_eos=True))
    assert next(stream).token_ids
    assert stream.cancel()
    assert stream.code() == grpc.StatusCode.CANCELLED
