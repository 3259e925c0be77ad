//! Embeddings and reranking, against sentence-transformers' answers for tiny models.

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::join_all;
use serde::Deserialize;
use serde_json::{Value, json};
use slabserve_files::read_json;
use slabserve_frontend::grpc::proto::{EmbedRequest, PoolingOptions, RerankRequest, TokenIds};

use crate::harness::{ConfigFile, Daemon, Folder, KERNELS, Process, assert_mentions, model_table};

const EMBEDDINGS: &str = "/v1/embeddings";
const EMBEDDERS: [&str; 6] = ["roberta", "mpnet", "modernbert", "qwen3", "bert-dense", "bert"];
const RERANKERS: [&str; 5] = [
    "bert-reranker",
    "xlm-roberta-reranker",
    "modernbert-reranker",
    "qwen3-reranker",
    "qwen3-classifier",
];
const TOLERANCE: f32 = 2e-5;

fn reference(folder: &Folder) -> Value {
    read_json(&folder.file("reference.json")).unwrap()
}

fn floats(list: &Value) -> Vec<f32> {
    Vec::deserialize(list).unwrap()
}

async fn embed(daemon: &Daemon, body: Value) -> Vec<Vec<f32>> {
    let reply = daemon.post_ok(EMBEDDINGS, &body).await;
    reply["data"].as_array().unwrap().iter().map(|item| floats(&item["embedding"])).collect()
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32], what: &str) {
    let is_close = got.iter().zip(want).all(|(got, want)| (got - want).abs() <= TOLERANCE);
    assert!(is_close && got.len() == want.len(), "{what}: {got:?} is not {want:?}");
}

async fn assert_embeds_as_its_reference(folder: &Folder, flags: &str) {
    let (daemon, reference) = (Daemon::serve(folder, flags).await, reference(folder));
    for (key, prompt_name) in [("plain", None), ("query", Some("query"))] {
        let body =
            json!({"input": reference["texts"], "prompt_name": prompt_name, "truncate": true});
        let want = Vec::<Vec<f32>>::deserialize(&reference[key]).unwrap();
        let what = format!(
            "{} {key} {flags}",
            read_json::<Value>(&folder.file("config.json")).unwrap()["model_type"]
        );
        assert_close(&embed(&daemon, body).await.concat(), &want.concat(), &what);
    }
}

#[tokio::test]
async fn every_family_embeds_as_sentence_transformers_does() {
    for name in EMBEDDERS {
        for kernels in KERNELS {
            assert_embeds_as_its_reference(&Folder::pooling(name), &format!("--kernels {kernels}"))
                .await;
        }
    }
}

#[tokio::test]
async fn every_family_reranks_as_sentence_transformers_does() {
    for name in RERANKERS {
        let folder = Folder::pooling(name);
        let Value::Object(mut body) = reference(&folder) else { panic!("not an object") };
        let mut want = Vec::from_iter(floats(&body["scores"]).into_iter().enumerate());
        want.sort_by(|one, other| other.1.total_cmp(&one.1));
        let (order, scores): (Vec<_>, Vec<_>) = want.into_iter().unzip();
        body.insert("truncate".into(), true.into());
        for kernels in KERNELS {
            let daemon = Daemon::serve(&folder, &format!("--kernels {kernels}")).await;
            let reply = daemon.post_ok("/v1/rerank", &body.clone().into()).await;
            let column = |key| {
                Value::from_iter(
                    reply["results"].as_array().unwrap().iter().map(|it| it[key].clone()),
                )
            };
            assert_close(&floats(&column("relevance_score")), &scores, name);
            assert_eq!(column("index"), json!(order), "{name}");
        }
    }
}

#[tokio::test]
async fn older_spellings_of_a_checkpoint_give_the_same_vectors() {
    let bert = Folder::pooling("bert").with_tensors(|tensors| {
        let old = |name: String| {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")
        };
        *tensors = std::mem::take(tensors)
            .into_iter()
            .map(|(name, it)| (format!("bert.{}", old(name)), it))
            .collect();
    });
    let bert = bert
        .with_json("tokenizer.json", |tokenizer| tokenizer["normalizer"] = Value::Null)
        .with_text("tokenizer_config.json", r#"{"model_max_length": 1e30}"#)
        .with_text(
            "sentence_bert_config.json",
            r#"{"max_seq_length": 300, "do_lower_case": true}"#,
        );
    let flags = "\u{feff}{\"pooling_mode_mean_tokens\": true,\r\n\"include_prompt\": false}";
    assert_embeds_as_its_reference(&bert.with_text("1_Pooling/config.json", flags), "").await;
    let modernbert = Folder::pooling("modernbert").with_json("config.json", |config| {
        config
            .as_object_mut()
            .unwrap()
            .retain(|key, _| !["rope_parameters", "layer_types"].contains(&&**key));
    });
    assert_embeds_as_its_reference(&modernbert, "").await;
    assert_embeds_as_its_reference(&Folder::pooling("mpnet").with_text("modules.json", "[]"), "")
        .await;
}

#[tokio::test]
async fn a_vector_has_the_same_bits_alone_and_in_any_batch() {
    for name in ["bert-dense", "mpnet", "modernbert", "qwen3"] {
        let folder = Folder::pooling(name);
        let ids = |length: usize| Vec::from_iter((0..length).map(|at| 4 + (at * at + at / 7) % 50));
        let inputs = [1, 300, 17, 2, 257, 64, 33, 280, 5].map(ids);
        let (daemon, mut alone) = (Daemon::serve(&folder, "--no-prefix-cache").await, Vec::new());
        for input in &inputs {
            alone.extend(embed(&daemon, json!({"input": input})).await);
        }
        let daemon = Daemon::serve(&folder, "--batch-size 700 --threads 3").await;
        let from = |first: usize| embed(&daemon, json!({"input": inputs[first..]}));
        for (first, together) in join_all((0..inputs.len()).map(from)).await.iter().enumerate() {
            assert_eq!(together[..], alone[first..], "{name}");
        }
    }
}

#[tokio::test]
async fn every_form_of_input_and_output_gives_the_same_vector() {
    let daemon = Daemon::serve(Folder::pooling("modernbert"), "").await;
    let plain = embed(&daemon, json!({"input": "ab c"})).await.remove(0);
    let ids = vec![0, 4, 31, 6, 2];
    for input in [json!(["ab c"]), json!(ids), json!([ids])] {
        assert_eq!(embed(&daemon, json!({"input": input})).await, [&plain[..]]);
    }
    for input in [json!("ab c d"), json!([0, 4, 31, 6, 7, 2])] {
        let body = json!({"input": input, "truncate_prompt_tokens": 5});
        assert_eq!(embed(&daemon, body).await, [&plain[..]]);
    }

    let reply = daemon
        .post_ok(EMBEDDINGS, &json!({"input": ["a", "ab c"], "encoding_format": "base64"}))
        .await;
    let bytes = BASE64_STANDARD.decode(reply["data"][1]["embedding"].as_str().unwrap()).unwrap();
    assert_eq!(bytes, Vec::from_iter(plain.iter().flat_map(|value| value.to_le_bytes())));
    assert_eq!(reply["usage"], json!({"prompt_tokens": 8, "total_tokens": 8}));

    let length = plain[..5].iter().map(|value| value * value).sum::<f32>().sqrt();
    let cut = embed(&daemon, json!({"input": "ab c", "dimensions": 5})).await;
    assert_close(&cut[0], &Vec::from_iter(plain[..5].iter().map(|value| value / length)), "cut");

    let options = Some(PoolingOptions { truncate_prompt_tokens: 5, ..Default::default() });
    for request in [
        EmbedRequest { input: vec!["ab c d".into()], options, ..Default::default() },
        EmbedRequest { input_ids: vec![TokenIds { values: ids }], ..Default::default() },
    ] {
        let reply = daemon.grpc().embed(request).await.unwrap().into_inner();
        assert_eq!((&reply.embeddings[0].values, reply.usage.unwrap().prompt_tokens), (&plain, 5));
    }
}

#[tokio::test]
async fn one_daemon_sends_each_task_to_its_model_and_counts_its_usage() {
    let folders =
        [Folder::tiny("llama"), Folder::pooling("bert"), Folder::pooling("bert-reranker")];
    let names = ["chat", "embed", "rerank"];
    let tables = Vec::from_iter(
        names.iter().zip(&folders).map(|(name, it)| model_table(name, it, "max_queue = 0")),
    );
    let config = ConfigFile::new(&[&tables.concat()]);
    let checked = Process::run(&mut config.command("--check-config")).await.stdout;
    assert!(
        checked.lines().nth(2).unwrap().split_whitespace().rev().take(3).eq(["300", "0", "0"]),
        "{checked}"
    );
    let daemon = config.serve().await;
    let listed: Value = daemon.get("/v1/models").await.json().await.unwrap();
    assert_eq!([0, 1, 2].map(|at| &listed["data"][at]["task"]), ["generate", "embed", "rerank"]);

    assert_eq!(embed(&daemon, json!({"input": vec!["a"; 100]})).await.len(), 100);
    let body = json!({"query": "a", "documents": ["b", {"text": "c d"}, "e"], "top_n": 2, "return_documents": true});
    let reply = daemon.post_ok("/rerank", &body).await;
    let documents = Vec::from(["b", "c d", "e"].map(String::from));
    let request =
        RerankRequest { query: "a".into(), documents: documents.clone(), ..Default::default() };
    let ranked = daemon.grpc().rerank(request).await.unwrap().into_inner().results;
    assert_eq!(reply["results"].as_array().unwrap().len(), 2);
    for (result, ranked) in reply["results"].as_array().unwrap().iter().zip(ranked) {
        assert_eq!(result["document"]["text"], documents[ranked.index as usize]);
        assert_eq!(f32::deserialize(&result["relevance_score"]).unwrap(), ranked.relevance_score);
    }

    let usage: Value = daemon.get("/v1/usage").await.json().await.unwrap();
    let row = |at: usize| {
        json!(["model", "requests", "prompt_tokens"].map(|key| &usage["data"][at][key]))
    };
    assert_eq!([row(0), row(1)], [json!(["embed", 1, 300]), json!(["rerank", 2, 32])]);
    let metrics = daemon.metrics().await;
    assert_eq!(metrics.count(r#"prompt_tokens_total{tenant="default",model="embed"}"#), 300);
    assert_eq!(
        metrics.count(r#"requests_total{tenant="default",outcome="completed",model="rerank"}"#),
        2
    );

    let long = "a ".repeat(299);
    for (path, body, field) in [
        (EMBEDDINGS, json!({"input": "a", "model": "chat"}), "model"),
        (EMBEDDINGS, json!({"input": "a", "model": "rerank"}), "model"),
        ("/v1/completions", json!({"prompt": "a", "model": "embed"}), "model"),
        ("/v1/rerank", json!({"query": "a", "documents": ["b"], "model": "embed"}), "model"),
        (EMBEDDINGS, json!({"input": ["a", long]}), "input[1]"),
        (EMBEDDINGS, json!({"input": [[4], []]}), "input[1]"),
        (EMBEDDINGS, json!({"input": [64]}), "input[0]"),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), "input"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 17}), "dimensions"),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 0}), "dimensions"),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), "encoding_format"),
        (EMBEDDINGS, json!({"input": "a", "prompt_name": "absent"}), "prompt_name"),
        (EMBEDDINGS, json!({"input": "a", "truncate_prompt_tokens": 1}), "input[0]"),
        ("/v1/rerank", json!({"query": "a", "documents": []}), "documents"),
        ("/v1/rerank", json!({"query": "a", "documents": ["b", long]}), "documents[1]"),
        ("/v1/rerank", json!({"documents": ["b"]}), "query"),
    ] {
        let response = daemon.post(path, &body).await;
        assert_eq!(response.status(), 400, "{body}");
        assert_eq!(response.json::<Value>().await.unwrap()["error"]["param"], field, "{body}");
    }
}

#[tokio::test]
async fn a_text_that_gives_nan_fails_alone() {
    let poisoned = Folder::pooling("bert").with_tensors(|tensors| {
        tensors.get_mut("embeddings.word_embeddings.weight").unwrap().row(63).fill(f32::NAN);
    });
    let daemon = Daemon::serve(poisoned, "").await;
    let alone = embed(&daemon, json!({"input": "a"})).await;
    let bad = json!({"input": [4, 63]});
    let (failed, beside) =
        tokio::join!(daemon.post(EMBEDDINGS, &bad), embed(&daemon, json!({"input": "a"})));
    assert_eq!((failed.status().as_u16(), beside), (500, alone));
}

#[tokio::test]
async fn a_model_that_would_give_wrong_vectors_does_not_start() {
    let bert = || Folder::pooling("bert");
    let labels = json!({"id2label": {"0": "no", "1": "yes"}});
    for (folder, flags, cause) in [
        (bert(), "--ctx-size 303", "302 positions"),
        (bert().with_config(json!({"position_embedding_type": "alibi"})), "", "alibi"),
        (bert().without("1_Pooling/config.json"), "", "1_Pooling"),
        (Folder::pooling("bert-reranker").with_config(labels), "", "2 labels"),
        (Folder::pooling("qwen3").with_text("1_Pooling/config.json", "{}"), "", "lasttoken"),
        (Folder::pooling("qwen3").with_config(json!({"is_causal": false})), "", "causal qwen3"),
    ] {
        let ended = Process::spawn(Daemon::command(flags).arg(folder.as_ref())).ended().await;
        assert_eq!(ended.code, Some(1), "{cause}");
        assert_mentions(&ended.stderr, &[cause]);
    }
}
