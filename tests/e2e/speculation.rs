//! On the CPU, drafts change no token and no bit of a logprob.

use serde_json::json;
use slabserve_frontend::grpc::proto::GenerateRequest;
use slabserve_frontend::grpc::proto::generate_request::Format;

use crate::bad_checkpoints::assert_refused;
use crate::harness::{
    Ask, Daemon, Folder, HYBRIDS, KERNELS, MixedBatch, Process, Reply, VOCABULARY,
    assert_identical, assert_mentions, cached, drafted_by, every_kind_of_state, greedy, prompt,
    repetitive, slabserve,
};

const NGRAM: &str = "--spec-type ngram";

/// The n-gram proposer drafts the next five letters after "ABCD", and the format accepts two of
/// them.
fn five_drafted_and_two_accepted(reply: &str) -> GenerateRequest {
    GenerateRequest {
        prompt: Some("ABCDEFGHIJ-ABC".into()),
        format: Some(Format::Regex(reply.into())),
        ..greedy(Vec::new(), 20)
    }
}

/// An approximate comparison, for kernels whose sums depend on the batch.
fn assert_close(actual: &Reply, expected: &Reply, what: &str) {
    assert_eq!(actual.token_ids, expected.token_ids, "{what}");
    for (actual, expected) in actual.logprobs.iter().zip(&expected.logprobs) {
        let [actual, expected] = [actual, expected].map(|it| it.chosen.as_ref().unwrap().logprob);
        assert!((actual - expected).abs() < 2e-3, "{what}: {actual} against {expected}");
    }
}

#[tokio::test]
async fn drafts_change_no_bit_under_any_sampler_alone_or_in_a_batch() {
    for family in every_kind_of_state() {
        let (model, draft) = (Folder::tiny(family), Folder::nearly(family));
        let mixed_batch = MixedBatch::of(model.as_ref(), "", repetitive(40)).await;
        for flags in [NGRAM.into(), drafted_by(&draft)] {
            let (daemon, what) = (Daemon::serve(&model, &flags).await, format!("{family} {flags}"));
            mixed_batch.check_one_by_one(&daemon, &what).await;
            mixed_batch.check(&daemon, &what).await;
            let (drafted, accepted) = daemon.await_metrics(|now| now.is_idle()).await.drafts();
            assert!((50..drafted).contains(&accepted), "{what}: {accepted} of {drafted}");
        }
    }
}

/// This shows that the draft model's KV and state are right, and that it samples with the request's
/// own parameters.
#[tokio::test]
async fn a_model_that_drafts_for_itself_is_never_wrong() {
    let samplers = [
        json!({"temperature": 0, "repetition_penalty": 1.3, "dry_multiplier": 2}),
        json!({"seed": 1, "temperature": 1.5, "xtc_probability": 0.5, "frequency_penalty": 0.4}),
    ];
    for family in ["llama", "qwen2", "qwen3_5", "mamba2"] {
        let model = Folder::tiny(family);
        // The prompt takes the draft model three steps.
        let flags = format!("{} --batch-size 16 --draft-max 4", drafted_by(&model));
        let daemon = Daemon::serve(&model, &flags).await;
        for sampler in &samplers {
            daemon.generate(&greedy(prompt(40, 0), 100).sampled(sampler.clone())).await;
        }
        let (drafted, accepted) = daemon.metrics().await.drafts();
        assert!(
            accepted == drafted && (140..=160).contains(&drafted),
            "{family}: {accepted} of {drafted}"
        );
    }
}

#[tokio::test]
async fn the_state_ends_at_the_accepted_token_even_if_no_draft_follows() {
    let request = five_drafted_and_two_accepted("DEFQRSUVWXYZ");
    for family in ["mistral"].into_iter().chain(HYBRIDS) {
        let model = Folder::tiny(family);
        let plain = Daemon::serve(&model, "").await.generate(&request).await;
        for kernels in KERNELS {
            let flags = format!("{NGRAM} --draft-max 5 --kernels {kernels}");
            let daemon = Daemon::serve(&model, &flags).await;
            let assert = if kernels == "tuned" { assert_identical } else { assert_close };
            assert(&daemon.generate(&request).await, &plain, &format!("{family} {kernels}"));
            assert_eq!(daemon.metrics().await.drafts(), (5, 2), "{family} {kernels}");
        }
    }
}

#[tokio::test]
async fn a_reply_that_ends_in_a_draft_leaves_a_correct_snapshot() {
    for family in ["mistral", "lfm2", "mamba2", "qwen3_5"] {
        let model = Folder::tiny(family);
        let daemon = Daemon::serve(&model, &format!("{NGRAM} --draft-max 5")).await;
        daemon.generate(&five_drafted_and_two_accepted("DEFQ")).await;
        assert_eq!(daemon.metrics().await.drafts(), (5, 2), "{family}");

        let cold = Daemon::serve(&model, "--no-prefix-cache").await;
        for text in ["ABCDEFGHIJ-ABCDEFQ!", "ABCDEFGHIJ-ABCDEFGH"] {
            let sequel = GenerateRequest { prompt: Some(text.into()), ..greedy(Vec::new(), 5) };
            let reply = daemon.generate(&sequel).await;
            assert_eq!(cached(&reply), "ABCDEFGHIJ-ABCDEF".len(), "{family}");
            assert_identical(&reply, &cold.generate(&sequel).await, family);
        }
    }
}

#[tokio::test]
async fn a_stop_or_a_limit_inside_a_draft_ends_the_reply_there() {
    let model = Folder::tiny("qwen3_5");
    let (plain, daemon) = (Daemon::serve(&model, "").await, Daemon::serve(&model, NGRAM).await);
    let whole = five_drafted_and_two_accepted("DEFGHIJ-ABC");
    let third = plain.generate(&whole).await.token_ids[2];
    for request in [
        GenerateRequest { stop_token_ids: vec![third], format: None, ..whole.clone() }
            .sampled(json!({"seed": 1, "logit_bias": [[third, 3]], "min_tokens": 4})),
        GenerateRequest { stop: vec!["FG".into()], ..whole.clone() },
        GenerateRequest { max_tokens: Some(4), ..whole.clone() },
        five_drafted_and_two_accepted("DEFG"),
    ] {
        let (reply, expected) = (daemon.generate(&request).await, plain.generate(&request).await);
        assert_identical(&reply, &expected, &expected.text);
        assert_eq!((reply.text, reply.finish_reason), (expected.text, expected.finish_reason));
    }
    assert!(daemon.metrics().await.drafts().1 >= 6);
}

#[tokio::test]
async fn a_draft_model_may_be_of_any_family_and_pad_its_logits_differently() {
    let requests = &repetitive(24)[..4];
    for (family, other, width) in [("mamba2", "mistral", 300), ("llama", "qwen3_5", 352)] {
        let model = Folder::tiny(family);
        let draft = Folder::tiny(other).with_config(json!({"vocab_size": width}));
        let mixed_batch =
            MixedBatch::of(model.as_ref(), "--random-weights", requests.to_vec()).await;
        let flags = format!("--random-weights {NGRAM} {}", drafted_by(&draft));
        let daemon = Daemon::serve(&model, &flags).await;
        mixed_batch.check_one_by_one(&daemon, family).await;
        let beyond = json!({"temperature": 0, "repetition_penalty": 1.2});
        daemon.generate(&greedy(vec![VOCABULARY - 1; 3], 20).sampled(beyond)).await;
        assert!(daemon.metrics().await.drafts().0 > 0);
    }
}

#[tokio::test]
async fn a_token_that_the_draft_model_lacks_does_not_stop_it() {
    let model = Folder::tiny("llama");
    let draft = Folder::tiny("llama").with_config(json!({"vocab_size": 300}));
    let daemon = Daemon::serve(&model, &format!("--random-weights {}", drafted_by(&draft))).await;
    daemon.generate(&greedy(vec![VOCABULARY - 1; 3], 20)).await;
    assert!(daemon.metrics().await.drafts().0 > 0);
}

#[tokio::test]
async fn ngram_takes_over_when_a_bounded_sequence_outgrows_the_draft_model() {
    let (model, mut request) = (Folder::tiny("llama"), five_drafted_and_two_accepted("DEFQRSUVW"));
    request.prompt = request.prompt.map(|end| "0123456789".repeat(40) + &end);
    let bounded = format!("{NGRAM} --max-kv-size 48 --kv-tokens 112 --ctx-size 1000");
    let daemon = Daemon::serve(&model, &format!("{bounded} {}", drafted_by(&model))).await;
    daemon.generate(&request).await;
    assert_eq!(daemon.metrics().await.drafts(), (5, 2));
}

#[tokio::test]
async fn nan_in_the_draft_model_harms_no_reply() {
    let (model, request) = (Folder::tiny("llama"), greedy(prompt(20, 0), 40));
    let expected = Daemon::serve(&model, "").await.generate(&request).await;
    let broken = Folder::tiny("llama").with_own_head(|_, head| head.values.fill(f32::NAN));
    let daemon = Daemon::serve(&model, &drafted_by(&broken)).await;
    assert_identical(&daemon.generate(&request).await, &expected, "beside a broken draft model");
    assert_eq!(daemon.metrics().await.drafts(), (0, 0));
}

#[tokio::test]
async fn a_draft_model_that_does_not_fit_is_refused_with_the_reason() {
    let llama = || Folder::tiny("llama");
    let swapped = llama().with_json("tokenizer.json", |tokenizer| {
        let vocabulary = &mut tokenizer["model"]["vocab"];
        (vocabulary["!"], vocabulary["#"]) = (vocabulary["#"].clone(), vocabulary["!"].clone());
    });
    let cases: [(_, &[_]); _] = [
        (swapped, &["does not fit", "tokenizer", "\"#\" as token 3", "\"!\""]),
        (llama().with_config(json!({"vocab_size": 1000})), &["does not fit", "1000", "320"]),
        (llama().with_config(json!({"model_type": "unheard"})), &["draft model", "unheard"]),
        (llama().without("tokenizer.json"), &["draft model", "tokenizer.json"]),
    ];
    for (draft, mentions) in cases {
        assert_refused(llama(), &format!("--random-weights {}", drafted_by(&draft)), mentions)
            .await;
    }
    assert_refused(llama(), "-md /no/such/folder", &["draft model", "/no/such/folder"]).await;
}

#[tokio::test]
async fn generate_takes_the_flags_and_the_estimate_covers_the_draft_model() {
    let (model, draft) = (Folder::tiny("lfm2"), Folder::tiny("llama"));
    let run = async |line: String| Process::run(slabserve(&line).arg(model.as_ref())).await.stdout;
    let generate = "generate --device cpu --raw -p abab --temp 0 -n 30";
    let drafting = format!("{generate} {NGRAM} --draft 3 {}", drafted_by(&draft));
    assert_eq!(run(drafting).await, run(generate.into()).await);

    let flags = format!("--kv-memory 1MiB {}", drafted_by(&draft));
    let report = run(format!("estimate --device cpu {flags}")).await;
    let [blocks, _] = Daemon::serve(&model, &flags).await.metrics().await.spare();
    let [undrafted, _] = Daemon::serve(&model, "--kv-memory 1MiB").await.metrics().await.spare();
    assert_mentions(&report, &["draft model", &format!(" {} tokens of", blocks * 16)]);
    assert!(blocks < undrafted, "the draft model's keys are part of --kv-memory");
}
