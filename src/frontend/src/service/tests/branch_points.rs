use super::*;
use crate::request::Role::{Assistant, Developer, System, User};

const RULES: &str = "Réponds en un mot.";

/// A template that, like Qwen3.5's, requires a user turn and opens the reply with a tag that past
/// replies lack.
const REASONING: &str = "\
    {% if not messages | selectattr('role', 'eq', 'user') | list %}\
    {{ raise_exception('no user') }}{% endif %}\
    {% for m in messages %}<s>{{ m.role }} {{ m.content.split('</think>')[-1] }}</s>{% endfor %}\
    {% if add_generation_prompt %}<s>assistant <think>{% endif %}";

async fn submit(files: &[(&str, &str)], turns: &[(Role, &str)]) -> (Service, Request) {
    let engine = ScriptedEngine::saying("");
    let service = engine.service_with(files, Settings::default());
    let chat: Vec<_> = turns.iter().map(|&(role, content)| Message::new(role, content)).collect();
    complete(&service, Prompt::Chat(chat.into()), ReplyOptions::default()).await;
    (service, engine.latest().await.request)
}

/// The text before each branch point.
async fn prefixes(template: &str, turns: &[(Role, &str)]) -> Vec<String> {
    let (service, request) = submit(&[("chat_template.jinja", template)], turns).await;
    let mut prefixes = Vec::new();
    for length in request.branch_points {
        prefixes.push(
            service
                .detokenize(&Caller::default(), request.prompt[..length].to_vec())
                .await
                .unwrap(),
        );
    }
    prefixes
}

#[tokio::test]
async fn a_chat_branches_after_its_system_prompt_and_before_the_reply_header() {
    let opening = format!("<s>system {RULES}</s><s>user");
    for role in [System, Developer] {
        let found = prefixes(REASONING, &[(role, RULES), (User, "語?")]).await;
        assert_eq!(found, [opening.clone(), format!("{opening} 語?</s>")]);
    }
}

#[tokio::test]
async fn a_turn_that_rewrites_the_reply_still_passes_through_the_branch_points() {
    let turns = [(System, RULES), (User, "hi"), (Assistant, "hm</think>yes"), (User, "why")];
    for tokenizer in [byte_level(), sentencepiece()] {
        let files =
            [("chat_template.jinja", REASONING), ("tokenizer.json", &tokenizer.to_string())];
        let (_, first) = submit(&files, &turns[..2]).await;
        let (_, second) = submit(&files, &turns).await;
        let &[opening, history] = &first.branch_points[..] else {
            panic!("{:?}", first.branch_points)
        };
        assert!(!second.prompt.starts_with(&first.prompt));
        assert!(second.prompt.starts_with(&first.prompt[..history]));
        assert_eq!(first.prompt[history - 1..=history], [EOS, BOS]);
        assert_eq!(second.branch_points[0], opening);
    }
}

#[tokio::test]
async fn a_default_system_prompt_is_a_branch_point_but_a_bare_header_is_not() {
    assert_eq!(prefixes(REASONING, &[(User, "a")]).await, ["<s>user a</s>"]);
    let found = prefixes(&format!("{RULES}{REASONING}"), &[(User, "a")]).await;
    assert_eq!(found, [format!("{RULES}<s>user"), format!("{RULES}<s>user a</s>")]);
}

#[tokio::test]
async fn a_system_prompt_folded_into_the_users_turn_is_found() {
    let template = "[INST] {{ messages[0].content }} {{ messages[1].content }} [/INST]";
    let found = prefixes(template, &[(System, RULES), (User, "a")]).await;
    assert_eq!(found, [format!("[INST] {RULES}")]);
}

#[tokio::test]
async fn a_branch_point_never_splits_a_token() {
    let template = "{{ messages[0].content }}{{ '<s>' if add_generation_prompt else '</s>' }}";
    assert_eq!(prefixes(template, &[(User, "a")]).await, ["a"]);
}

#[tokio::test]
async fn a_template_that_hides_its_boundaries_still_works() {
    let template = "{{ messages[0].content if add_generation_prompt else raise_exception('no') }}";
    assert!(prefixes(template, &[(System, RULES), (User, "a")]).await.is_empty());
}
