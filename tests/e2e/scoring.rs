//! The logprobs of a prompt's own tokens.

use slabserve_frontend::grpc::proto::{GenerateRequest, TokenLogprobs};
use tonic::Code;

use crate::harness::reference::{self, TOLERANCE, error_at};
use crate::harness::{Daemon, Folder, KERNELS, MAX_ROUNDS, POISON, Reply, greedy, prompt};

fn scoring(prompt: Vec<u32>, max_tokens: usize) -> GenerateRequest {
    GenerateRequest { echo: true, ..greedy(prompt, max_tokens) }
}

fn scores(reply: &Reply) -> &[TokenLogprobs] {
    &reply.echo.as_ref().unwrap().logprobs
}

#[tokio::test]
async fn scores_match_transformers_in_any_chunks_and_with_the_prompt_cached() {
    for (family, kernels) in
        ["llama", "qwen3_5"].into_iter().flat_map(|it| KERNELS.map(|k| (it, k)))
    {
        let cases = reference::tiny(family);
        let texts = cases.iter().map(|case| [&case.prompt[..], &case.tokens].concat());
        let requests: Vec<_> = texts.zip(0..).map(|(ids, at)| scoring(ids, at % 2)).collect();
        for batch_size in [7, 256] {
            let flags = format!("--kernels {kernels} --batch-size {batch_size}");
            let daemon = Daemon::serve(&Folder::tiny(family), &flags).await;
            daemon.all_at_once(&reference::requests(&cases)).await;
            for (case, reply) in cases.iter().zip(daemon.all_at_once(&requests).await) {
                let scores = &scores(&reply)[case.prompt.len() - 1..];
                let ids = scores.iter().map(|score| score.chosen.as_ref().unwrap().token_id);
                assert_eq!(Vec::from_iter(ids), case.tokens, "{family} {flags}");
                for (score, expected) in scores.iter().zip(&case.top_logprobs) {
                    assert!(
                        error_at(score, expected.iter().copied()) < TOLERANCE,
                        "{family} {flags}"
                    );
                    assert_eq!(score.chosen.as_ref(), score.top.first());
                }
            }
        }
    }
}

#[tokio::test]
async fn scores_are_the_same_bits_in_a_batch_with_preemption() {
    let model = Folder::tiny("llama");
    let requests: Vec<_> = (0..8).map(|variant| scoring(prompt(150, variant), 90)).collect();
    let alone = Daemon::serve(&model, "").await.one_by_one(&requests).await;
    let small_pool = Daemon::serve(&model, "--kv-tokens 400 --batch-size 4").await;
    for _ in 0..MAX_ROUNDS {
        for (reply, alone) in small_pool.all_at_once(&requests).await.iter().zip(&alone) {
            assert_eq!(scores(reply).len(), 149);
            assert_eq!((scores(reply), &reply.logprobs), (scores(alone), &alone.logprobs));
        }
        if small_pool.metrics().await.preemptions() > 0 {
            return;
        }
    }
    panic!("nobody was preempted");
}

#[tokio::test]
async fn a_prompt_that_scores_as_nan_fails_even_if_nothing_is_sampled() {
    let daemon = Daemon::serve(&Folder::poisoned("llama"), "").await;
    let status = daemon.try_generate(&scoring(vec![5, POISON, 6], 0)).await.unwrap_err();
    assert_eq!(status.code(), Code::Internal);
    assert_eq!(scores(&daemon.generate(&scoring(vec![5, 7, 6], 0)).await).len(), 2);
}
