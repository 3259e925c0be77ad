//! What ends or refuses a call: cancellation, deadlines and size.

use std::time::Duration;

use bytesize::ByteSize;
use futures_util::StreamExt;
use prost::Message as _;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::{DescriptorProto, FileDescriptorSet};

use super::*;
use crate::grpc::codec::LISTS;
use crate::request::{Token, TokenEvent};
use crate::server::{ListenOptions, Server};

#[tokio::test]
async fn a_cancelled_call_cancels_its_request() {
    for (streamed, has_deadline) in [(false, false), (true, false), (true, true)] {
        let engine = ScriptedEngine::stalling_after("a");
        let (_server, client) = serve(&engine).await;
        let (mut inference, mut request) = (client.inference(), tonic::Request::new(prompt("a")));
        if has_deadline {
            request.set_timeout(Duration::from_hours(9));
        }
        let call = tokio::spawn(async move {
            if streamed {
                inference.generate_stream(request).await.unwrap().into_inner().count().await;
            } else {
                inference.generate(request).await.unwrap();
            }
        });
        let submission = engine.latest().await;
        call.abort();
        submission.events.closed().await;
    }
}

/// Calls over bare HTTP/2, because a gRPC client would give up by its own clock and hide the
/// server's answer.
async fn call_briefly(server: &Server, method: &str) -> reqwest::Response {
    let message = prompt("a").encode_to_vec();
    let frame = [&[0, 0, 0, 0, message.len() as u8], &message[..]].concat();
    let client = reqwest::Client::builder().no_proxy().tls_certs_only([]).http2_prior_knowledge();
    let url = format!("http://{}/slabserve.v1.Inference/{method}", server.grpc_address);
    let request = client.build().unwrap().post(url).header("content-type", "application/grpc");
    request.header("grpc-timeout", "1S").body(frame).send().await.unwrap()
}

#[tokio::test]
async fn a_deadline_ends_a_call_that_has_no_token_yet() {
    let engine = ScriptedEngine::stalling_after("");
    let (server, _) = serve(&engine).await;
    let response = call_briefly(&server, "Generate").await;
    let status = tonic::Status::from_header_map(response.headers()).unwrap();
    assert_eq!(status.code(), Code::DeadlineExceeded);
    engine.latest().await.events.closed().await;
}

#[tokio::test]
async fn a_deadline_ends_a_stream() {
    let engine = ScriptedEngine::stalling_after("ab");
    let (_server, client) = serve(&engine).await;
    let mut request = tonic::Request::new(prompt("a"));
    // tonic's client watches its clock only until the stream begins.
    request.set_timeout(Duration::from_secs(2));
    let stream = client.inference().generate_stream(request).await.unwrap().into_inner();
    let messages: Vec<_> =
        stream.map(|it| it.map(|it| it.text).map_err(|it| it.code())).collect().await;
    assert_eq!(messages, [Ok("a".into()), Ok("b".into()), Err(Code::DeadlineExceeded)]);
    engine.latest().await.events.closed().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deadline_frees_the_row_of_a_client_that_does_not_read() {
    let engine = ScriptedEngine::stalling_after("");
    let (server, _) = serve(&engine).await;
    let _unread = call_briefly(&server, "GenerateStream").await;
    let events = engine.latest().await.events;
    // Far more than HTTP/2 sends to a client that does not read.
    let logprobs = Some(crate::request::Logprobs { chosen: 0.0, top: vec![(97, 0.0); 2000] });
    (0..500).for_each(|_| {
        _ = events.send(TokenEvent::Token(Token { id: 97, logprobs: logprobs.clone() }))
    });
    events.closed().await;
}

#[tokio::test]
async fn a_flood_of_empty_items_is_refused_undecoded() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let cases = [
        (1_000_000, 0, 0, "limit of 65536"),
        (0, 1_000_000, 0, "limit of 65536"),
        (1, 0, 65_536, "limit of 65536"),
        (65_536, 1, 0, "limit of 65536"),
        (65_536, 0, 0, "messages[0].role"),
    ];
    for (messages, stops, calls, expected) in cases {
        let message =
            Message { tool_calls: vec![ToolCall::default(); calls], ..Message::default() };
        let (messages, stop) = (vec![message; messages], vec![String::new(); stops]);
        let request = GenerateRequest { messages, stop, ..GenerateRequest::default() };
        let status = client.inference().generate(request).await.unwrap_err();
        assert_eq!(status.code(), Code::InvalidArgument);
        assert!(status.message().contains(expected), "{status}");
    }
}

#[tokio::test]
async fn a_flood_of_ids_is_refused_undecoded() {
    let (server, client) = listen(&ListenOptions { max_body: ByteSize::mib(5), ..options() }).await;
    server.open(ScriptedEngine::saying("").service());
    let (mut inference, ids) = (client.inference(), vec![1; (1 << 22) + 1]);
    let request = GenerateRequest { stop_token_ids: ids.clone(), ..prompt("a") };
    let refusals = [
        inference.generate(request).await.unwrap_err(),
        inference.detokenize(DetokenizeRequest { token_ids: ids, model: None }).await.unwrap_err(),
    ];
    for status in refusals {
        assert!(status.message().contains("more token ids than the limit"), "{status}");
    }
}

#[tokio::test]
async fn a_call_that_needs_no_key_takes_only_a_small_message() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let request = HealthCheckRequest { service: "a".repeat(5000) };
    let status = HealthClient::new(client.channel).check(request).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
}

#[tokio::test]
async fn a_flood_of_values_in_a_past_call_is_refused_unparsed() {
    let (_server, client) = serve(&ScriptedEngine::saying("")).await;
    let mut request = chat("assistant");
    let arguments = format!("[{}1]", "1,".repeat(1 << 20));
    request.messages[0].tool_calls.push(ToolCall { arguments, ..ToolCall::default() });
    let status = client.inference().generate(request).await.unwrap_err();
    assert!(status.message().contains("JSON values, but the limit"), "{status}");
}

#[test]
fn the_limit_counts_every_list_of_strings_or_messages() {
    fn lists(all: &[DescriptorProto], name: &str) -> Vec<Vec<u32>> {
        let message = all.iter().find(|it| name.ends_with(&format!(".{}", it.name())));
        let mut paths = Vec::new();
        for field in message.iter().flat_map(|it| &it.field) {
            let is_list = field.label() == Label::Repeated && field.r#type() != Type::Uint32;
            let rests = is_list.then(Vec::new).into_iter().chain(lists(all, field.type_name()));
            paths.extend(rests.map(|rest| [vec![field.number() as u32], rest].concat()));
        }
        paths
    }
    let files = FileDescriptorSet::decode(DESCRIPTORS).unwrap().file;
    assert_eq!(lists(&files[0].message_type, ".GenerateRequest"), LISTS);
}
