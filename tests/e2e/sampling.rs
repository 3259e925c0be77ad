//! Sampling options, from each API through to the sampler.

use std::collections::BTreeSet;

use serde_json::{Value, json};
use slabserve_frontend::grpc::proto::{Candidate, GenerateRequest, Message};
use tonic::Code;

use crate::harness::{
    Ask, Daemon, Folder, KERNELS, Process, VOCABULARY, assert_identical, greedy, prompt, slabserve,
};

fn request(options: Value) -> GenerateRequest {
    greedy(prompt(5, 0), 40).sampled(options)
}

#[tokio::test]
async fn seeds_repeat_and_unseeded_requests_differ() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let seeded = [0, 5, 6].map(|seed| request(json!({"seed": seed})));
    let (alone, together) = (daemon.one_by_one(&seeded).await, daemon.all_at_once(&seeded).await);
    for (together, alone) in together.iter().zip(&alone) {
        assert_identical(together, alone, "beside other seeds");
    }

    let unseeded = [json!(null), json!(-1), json!(u32::MAX)].map(|it| request(json!({"seed": it})));
    let random = daemon.all_at_once(&[unseeded.clone(), unseeded].concat()).await;
    let distinct: BTreeSet<_> = alone.iter().chain(&random).map(|it| &it.token_ids).collect();
    assert_eq!(distinct.len(), 9);
}

#[tokio::test]
async fn every_api_and_the_command_line_give_the_same_text_for_a_seed() {
    let model = Folder::tiny("qwen3");
    let options = json!({
        "seed": 7, "temperature": 1.3, "top_k": 30, "top_p": 0.9, "min_p": 0.02, "typical_p": 0.95,
        "top_n_sigma": 3, "xtc_probability": 0.5, "xtc_threshold": 0.15, "logit_bias": {"70": 4},
        "repeat_penalty": 1.2, "repeat_last_n": 20, "presence_penalty": 0.3, "frequency_penalty": 0.1,
        "dry_multiplier": 2, "dry_base": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 30,
        "dry_sequence_breakers": ["e", 70], "mirostat": 2, "mirostat_tau": 2, "mirostat_eta": 0.3,
    });
    let flag = |(field, value): (&String, _)| format!("--{} {value}", field.replace('_', "-"));
    let flags = &Vec::from_iter(options.as_object().unwrap().iter().map(flag)).join(" ");
    let mut generate =
        slabserve(&format!("generate --device cpu -p Hi -n 40 --ignore-eos {flags}"));
    let printed = Process::run(generate.arg(model.as_ref())).await.stdout;
    assert!(!printed.is_empty());

    let daemon = Daemon::serve(&model, "").await;
    let messages =
        vec![Message { role: "user".into(), content: "Hi".into(), ..Message::default() }];
    let by_grpc = GenerateRequest { messages, ..greedy(vec![], 40) }.sampled(options.clone());
    assert_eq!(daemon.generate(&by_grpc).await.text, printed);

    let with_defaults = Daemon::serve(&model, flags).await;
    for (daemon, mut chat) in [(daemon, options), (with_defaults, json!({}))] {
        chat["messages"] = json!([{"role": "user", "content": "Hi"}]);
        (chat["max_tokens"], chat["ignore_eos"]) = (40.into(), true.into());
        let reply = daemon.post_ok("/v1/chat/completions", &chat).await;
        assert_eq!(reply["choices"][0]["message"]["content"], printed);
    }
}

#[tokio::test]
async fn edge_values_mean_greedy_or_off_in_a_mixed_batch() {
    let (best, unfiltered) = (json!({"temperature": 0}), json!({"seed": 1}));
    let cases = [
        (json!({"temperature": 3e-6}), &best),
        (json!({"temperature": 2e-5, "seed": 1}), &best),
        (json!({"temperature": -1}), &best),
        (json!({"top_k": 1}), &best),
        (json!({"top_p": 0}), &best),
        (json!({"top_p": 0.0005}), &best),
        (json!({"min_p": 1}), &best),
        (json!({"seed": 1, "top_k": 0}), &unfiltered),
        (json!({"seed": 1, "top_k": -1}), &unfiltered),
        (json!({"seed": 1, "top_k": 321}), &unfiltered),
        (json!({"seed": 1, "top_k": 1_i64 << 32 | 1}), &unfiltered),
        (json!({"seed": 1, "top_p": 1, "min_p": 0}), &unfiltered),
    ];
    // A top_k of zero is off here too.
    let model =
        Folder::tiny("llama").with_json("generation_config.json", |it| it["top_k"] = 0.into());
    for kernels in KERNELS {
        let daemon = Daemon::serve(&model, &format!("--kernels {kernels}")).await;
        let plain = daemon.one_by_one(&[request(best.clone()), request(unfiltered.clone())]).await;
        assert_ne!(plain[0].token_ids, plain[1].token_ids);
        let replies = daemon.all_at_once(&cases.clone().map(|(edge, _)| request(edge))).await;
        for ((edge, meaning), reply) in cases.iter().zip(replies) {
            let expected = &plain[usize::from(**meaning == unfiltered)];
            assert_eq!(reply.token_ids, expected.token_ids, "{edge} with {kernels} kernels");
        }
    }
}

/// The temperature comes after the filters, so a high one samples every token that they keep.
#[tokio::test]
async fn each_row_samples_from_just_what_its_own_filter_keeps() {
    let model = Folder::tiny("llama");
    for kernels in KERNELS {
        let daemon = Daemon::serve(&model, &format!("--kernels {kernels}")).await;
        let first_token = greedy(prompt(5, 0), 1);
        let top = daemon.generate(&first_token).await.logprobs.remove(0).top;
        let p = |rank: usize| top[rank].logprob.exp();
        let filters = [
            ("top_p", json!(p(0) + p(1) / 2.0), 2),
            ("top_k", json!(3), 3),
            ("min_p", json!((p(3) + p(4)) / 2.0 / p(0)), 4),
        ];
        let draw = |seed: usize| {
            let (name, value, _) = &filters[seed % filters.len()];
            first_token.clone().sampled(json!({*name: value, "temperature": 50, "seed": seed}))
        };
        let replies = daemon.all_at_once(&(0..120).map(draw).collect::<Vec<_>>()).await;
        for (index, (name, _, kept)) in filters.iter().enumerate() {
            let own = replies.iter().skip(index).step_by(filters.len());
            let sampled: BTreeSet<_> = own.map(|reply| reply.token_ids[0]).collect();
            let likeliest = top[..*kept].iter().map(|Candidate { token_id, .. }| *token_id);
            assert_eq!(sampled, likeliest.collect(), "{name} with {kernels} kernels");
        }
    }
}

/// Pearson's test, with the tokens under the likeliest twenty as one bin.
#[tokio::test]
async fn samples_follow_the_tempered_and_filtered_probabilities() {
    let model = Folder::tiny("llama");
    let daemon = Daemon::serve(&model, "").await;
    let first_token = greedy(prompt(5, 0), 1);
    let top = daemon.generate(&first_token).await.logprobs.remove(0).top;
    let raw: Vec<f64> = top.iter().map(|it| f64::from(it.logprob).exp()).collect();
    let flattened: Vec<f64> = raw[..8].iter().map(|p| p.sqrt()).collect();
    let flattened = flattened.iter().map(|p| p / flattened.iter().sum::<f64>()).collect();

    for (mut options, shares) in
        [(json!({}), raw), (json!({"top_k": 8, "temperature": 2}), flattened)]
    {
        let mut sampled = Vec::new();
        for seed in 0..16 {
            (options["seed"], options["n"]) = (seed.into(), 125.into());
            let reply = daemon.generate(&first_token.clone().sampled(options.clone())).await;
            sampled.extend(reply.choices.iter().map(|choice| choice.token_ids[0]));
        }
        let count = |id| sampled.iter().filter(|&&token| token == id).count() as f64;
        let bins = top.iter().zip(shares).map(|(it, share)| (count(it.token_id), share * 2000.0));
        let mut bins: Vec<_> = bins.filter(|&(_, expected)| expected >= 5.0).collect();
        let rest = bins.iter().fold((2000.0, 2000.0), |rest, bin| (rest.0 - bin.0, rest.1 - bin.1));
        bins.push((rest.0, rest.1.max(1e-6)));
        let chi_squared: f64 = bins.iter().map(|(seen, due)| (seen - due).powi(2) / due).sum();
        // Chance exceeds this bound once in a thousand runs, with twenty degrees of freedom.
        assert!(bins.len() > 5 && chi_squared < 45.3, "{options}: {chi_squared} from {bins:?}");
    }
}

#[tokio::test]
async fn every_option_changes_a_greedy_reply_and_only_its_own() {
    let model = Folder::tiny("llama");
    for kernels in KERNELS {
        let daemon = Daemon::serve(&model, &format!("--kernels {kernels}")).await;
        // Two favoured tokens make the plain reply repeat itself.
        let with = |mut options: Value| {
            (options["temperature"], options["seed"]) = (0.into(), 1.into());
            options["logit_bias"] = json!({"70": 30, "71": 30});
            request(options)
        };
        let plain = daemon.generate(&with(json!({}))).await.token_ids;
        assert!(plain.iter().all(|id| [70, 71].contains(id)), "{plain:?}");
        let cases = [
            (json!({"repeat_penalty": 20}), true),
            (json!({}), false),
            (json!({"presence_penalty": 40}), true),
            (json!({"frequency_penalty": 5}), true),
            (json!({"frequency_penalty": 5, "repeat_last_n": 0}), false),
            (json!({"dry_multiplier": 5}), true),
            (json!({"dry_multiplier": 5, "dry_sequence_breakers": [70, 71]}), false),
            (json!({"xtc_probability": 1, "xtc_threshold": 0.01}), true),
            (json!({"xtc_probability": 1, "xtc_threshold": 0.6}), false),
        ];
        let replies = daemon.all_at_once(&cases.clone().map(|(options, _)| with(options))).await;
        for ((options, differs), reply) in cases.iter().zip(replies) {
            assert_eq!(reply.token_ids != plain, *differs, "{options} with {kernels} kernels");
        }
    }
}

#[tokio::test]
async fn a_favoured_stop_token_waits_for_min_tokens_and_banning_everything_is_explained() {
    let daemon = Daemon::serve(&Folder::tiny("llama"), "").await;
    let eager = request(json!({"logit_bias": {"70": 100}, "min_tokens": 3}));
    let reply = daemon.generate(&GenerateRequest { stop_token_ids: vec![70], ..eager }).await;
    assert_eq!((reply.token_ids.len(), reply.token_ids[3], &*reply.finish_reason), (4, 70, "stop"));

    let bans: Vec<_> = (0..VOCABULARY).map(|id| (id, false)).collect();
    let status = daemon.try_generate(&request(json!({"logit_bias": bans}))).await.unwrap_err();
    assert_eq!(status.code(), Code::InvalidArgument);
    assert!(status.message().starts_with("logit_bias"), "{status}");
}
