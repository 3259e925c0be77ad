use super::*;

/// The reply's text and stop string, from a model that writes BOS for each `|`.
async fn stopped(script: &str, stops: &[&str]) -> (String, Option<String>) {
    let tokens = ids(script).into_iter().map(|id| if id == u32::from(b'|') { BOS } else { id });
    let service = ScriptedEngine::sampling(tokens.chain([EOS]).collect()).service();
    let stop = stops.iter().map(|&stop| stop.into()).collect();
    let reply = complete(&service, chat("a"), ReplyOptions { stop, ..Default::default() }).await;
    (reply.output.text, reply.ending.stop_string)
}

#[tokio::test]
async fn a_stop_string_may_spell_a_special_token_alone_or_among_text() {
    for (script, stop, text) in [
        ("a|b", "<s>", "a"),
        ("|b", "<s>", ""),
        ("a|b.\n|user:c", "\n<s>user", "ab."),
        ("a|b||c", "<s><s>", "ab"),
        ("a|b<s>c", "<s>c", "ab"),
    ] {
        assert_eq!(stopped(script, &[stop]).await, (text.into(), Some(stop.into())), "{script:?}");
    }
}

#[tokio::test]
async fn part_of_a_special_token_stops_nothing_and_is_never_shown() {
    assert_eq!(stopped("a|b|", &["s", "<", "<s>x"]).await, ("ab".into(), None));
}
