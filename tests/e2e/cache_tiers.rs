//! The host and disk tiers give back what was evicted or lost in a restart, and change no bit.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use slabserve_frontend::grpc::proto::GenerateRequest;
use tempfile::TempDir;

use crate::harness::{
    Ask, ConfigFile, Daemon, Folder, KERNELS, Metrics, POISON, Process, Reply, WEIGHTS, adapters,
    assert_identical, assert_mentions, cached, eventually, greedy, images, model_table, prompt,
    slabserve,
};

/// A dense, a windowed and a hybrid model.
const MODELS: [&str; 3] = ["llama", "qwen2", "qwen3_5"];
/// One prompt of 900 tokens evicts another.
const SMALL_POOLS: &str = "--ctx-size 1000 --kv-tokens 1008 --state-slots 2";

struct CacheDir(TempDir);

impl CacheDir {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn flag(&self) -> String {
        format!("--cache-dir {}", self.0.path().display())
    }

    async fn serve(&self, model: impl AsRef<Path>, flags: &str) -> Daemon {
        Daemon::serve(model, &format!("{} {flags}", self.flag())).await
    }

    /// Starts a daemon for one request, and stops it.
    async fn ask(&self, model: impl AsRef<Path>, flags: &str, request: &GenerateRequest) -> Reply {
        let daemon = self.serve(model, flags).await;
        let reply = daemon.generate(request).await;
        stop(daemon).await;
        reply
    }

    /// The entries of requests, without the hashes of files.
    fn entries(&self) -> Vec<PathBuf> {
        let inside =
            |dir: PathBuf| dir.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
        let files = inside(self.0.path().join("prefix-cache")).flat_map(inside);
        let is_hash = |file: &Path| file.parent().unwrap().ends_with("0".repeat(16));
        files.filter(|it| it.extension().is_some_and(|it| it == "kv") && !is_hash(it)).collect()
    }
}

async fn stop(mut daemon: Daemon) {
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));
}

fn of_tier(metrics: &Metrics, name: &str, tier: &str) -> usize {
    metrics.count(&format!(r#"cache_tier_{name}{{tier="{tier}"}}"#))
}

fn faults(metrics: &Metrics, kind: &str) -> usize {
    metrics.count(&format!(r#"cache_tier_faults_total{{kind="{kind}"}}"#))
}

#[track_caller]
fn assert_hit(reply: &Reply, cold: &Reply, what: &str) {
    let tokens = cold.usage.unwrap().prompt_tokens as usize;
    assert!(cached(cold) == 0 && cached(reply) + 16 >= tokens, "{what}: {:?}", reply.usage);
    assert_identical(reply, cold, what);
}

#[tokio::test]
async fn an_evicted_prompt_comes_back_from_either_tier() {
    let request = greedy(prompt(900, 0), 8);
    for (family, tier) in MODELS.into_iter().flat_map(|it| [(it, "host"), (it, "disk")]) {
        let (dir, what) = (CacheDir::new(), format!("{family} from the {tier}"));
        let flag = if tier == "host" { "--host-cache 64MiB".into() } else { dir.flag() };
        let daemon = Daemon::serve(&Folder::tiny(family), &format!("{SMALL_POOLS} {flag}")).await;
        let cold = daemon.generate(&request).await;
        daemon.generate(&greedy(prompt(990, 1), 8)).await;
        assert_hit(&daemon.generate(&request).await, &cold, &what);

        let metrics = daemon.metrics().await;
        assert!(of_tier(&metrics, "hit_tokens_total", tier) >= 900 * 94 / 100, "{what}");
        assert_eq!(of_tier(&metrics, "load_seconds_count", tier), 1, "{what}");
        let [loaded, held] = ["loaded_bytes_total", "bytes"].map(|it| of_tier(&metrics, it, tier));
        assert!((1..held).contains(&loaded), "{what}");
    }
}

#[tokio::test]
async fn a_prompt_and_its_reply_come_back_after_a_restart() {
    let request = greedy(prompt(900, 0), 40);
    for family in MODELS {
        let (model, dir, flags) = (Folder::tiny(family), CacheDir::new(), "--ctx-size 1000");
        let cold = dir.ask(&model, flags, &request).await;
        assert_hit(&dir.ask(&model, flags, &request).await, &cold, family);

        let sequel = greedy([&request.prompt_ids[..], &cold.token_ids, &[5, 6]].concat(), 8);
        let (cold, reply) = (
            CacheDir::new().ask(&model, flags, &sequel).await,
            dir.ask(&model, flags, &sequel).await,
        );
        assert_hit(&reply, &cold, family);
    }
}

#[tokio::test]
async fn every_kind_of_state_comes_back_with_either_version_of_the_kernels() {
    let adapter = adapters::flags(&["llama.all"]) + " --default-lora llama.all";
    let cases = [
        ("mistral", ""),
        ("gemma4", ""),
        ("deepseek_v2", ""),
        ("mamba2", ""),
        ("lfm2", "--spec-type ngram"),
        ("llama", "--kv-cache-type q4"),
        ("granite4", "--kv-cache-type fp8"),
        ("llama", "--max-kv-size 20"),
        ("llama", &adapter),
    ];
    // With chunks of one block, even the portable kernels see the same steps both times.
    let request = greedy(prompt(81, 0), 4);
    for ((family, flags), kernels) in cases.into_iter().flat_map(|it| KERNELS.map(|k| (it, k))) {
        let flags = format!("{flags} --kernels {kernels} --batch-size 16");
        let (model, dir) = (Folder::tiny(family), CacheDir::new());
        let cold = dir.ask(&model, &flags, &request).await;
        assert_hit(&dir.ask(&model, &flags, &request).await, &cold, &format!("{family} {flags}"));
    }
}

#[tokio::test]
async fn a_prompt_with_an_image_comes_back_unencoded_and_another_image_misses() {
    for family in ["gemma3", "qwen3_5"] {
        let (model, dir) = (images::model(family), CacheDir::new());
        let question = "What does this show? Answer in a sentence of no more than twenty words.";
        let [one, other] = ["a.png", "b.png"].map(|name| images::asking(&[name, question]));
        let cold = dir.ask(&model, "", &one).await;
        let daemon = dir.serve(&model, "").await;
        assert_eq!(cached(&daemon.generate(&other).await), 0, "{family}");
        let encoded = daemon.metrics().await.count("encoded_picture_tokens_total");
        assert_hit(&daemon.generate(&one).await, &cold, family);
        assert_eq!(daemon.metrics().await.count("encoded_picture_tokens_total"), encoded);
    }
}

#[tokio::test]
async fn whatever_changes_the_bits_is_a_miss_and_a_copy_of_the_model_is_not() {
    let (model, dir, request) = (Folder::tiny("llama"), CacheDir::new(), greedy(prompt(70, 0), 2));
    let cold = dir.ask(&model, "", &request).await;
    let lora = adapters::folder("llama.all");
    let [half, whole] =
        [0.5, 1.0].map(|it| format!("--lora-scaled {}:{it}", lora.file("").display()));
    let others = [
        "--quantize q8",
        "--kv-cache-type q8",
        "--kernels portable",
        "--random-weights",
        &half,
        &whole,
    ];
    for flags in others {
        assert_eq!(cached(&dir.ask(&model, flags, &request).await), 0, "{flags}");
    }
    assert_eq!(cached(&dir.ask(&model, "--random-weights", &request).await), 64);
    assert_eq!(cached(&dir.ask(&model, "", &request.salted("salt")).await), 0);
    assert_hit(&dir.ask(Folder::tiny("llama"), "--batch-size 9", &request).await, &cold, "a copy");

    let retrained = |bytes: &mut Vec<u8>| *bytes.iter_mut().nth_back(3).unwrap() ^= 1;
    let _lora = lora.with_bytes(adapters::PEFT_WEIGHTS, retrained);
    assert_eq!(cached(&dir.ask(&model, &whole, &request).await), 0);
    assert_eq!(cached(&dir.ask(model.with_bytes(WEIGHTS, retrained), "", &request).await), 0);
}

#[tokio::test]
async fn tenants_keep_their_own_entries_however_they_are_numbered() {
    let (model, dir, request) = (Folder::tiny("llama"), CacheDir::new(), greedy(prompt(70, 0), 2));
    let mut hits = Vec::new();
    for (tenants, caller) in [(["a", "b"], "b"), (["b", "c"], "c"), (["b", "c"], "b")] {
        let tables = tenants.map(|name| format!("[tenants.{name}]\nkeys = ['sk-{name}']\n"));
        fs::write(dir.0.path().join("tenants.toml"), tables.concat()).unwrap();
        let daemon =
            dir.serve(&model, &format!("--tenants {}/tenants.toml", dir.0.path().display())).await;
        let mut call = tonic::Request::new(request.clone());
        call.metadata_mut().insert("authorization", format!("Bearer sk-{caller}").parse().unwrap());
        hits.push(cached(&daemon.grpc().generate(call).await.unwrap().into_inner()));
        stop(daemon).await;
    }
    assert_eq!(hits, [0, 0, 64]);
}

#[tokio::test]
async fn damaged_files_cost_one_recomputation() {
    let request = greedy(prompt(100, 0), 4);
    let damages: [fn(&Path); 3] = [
        |file| fs::write(file, &fs::read(file).unwrap()[..60]).unwrap(),
        |file| fs::write(file, vec![0x7f; fs::read(file).unwrap().len()]).unwrap(),
        |file| fs::remove_file(file).unwrap(),
    ];
    let (model, dir) = (Folder::tiny("qwen3_5"), CacheDir::new());
    let cold = dir.ask(&model, "", &request).await;
    for damage in damages {
        let daemon = dir.serve(&model, "").await;
        dir.entries().iter().for_each(|file| damage(file));
        let reply = daemon.generate(&request).await;
        assert_identical(&reply, &cold, "damaged");
        assert_eq!((cached(&reply), faults(&daemon.metrics().await, "lost_entry")), (0, 1));
        stop(daemon).await;
        assert_hit(&dir.ask(&model, "", &request).await, &cold, "rewritten");
    }
}

#[tokio::test]
async fn a_second_daemon_reads_the_folder_and_takes_it_over_when_the_first_is_killed() {
    let (model, dir) = (Folder::tiny("llama"), CacheDir::new());
    let [one, other] = [0, 1].map(|variant| greedy(prompt(70, variant), 2));
    let first = dir.serve(&model, "").await;
    let cold = first.generate(&one).await;
    eventually(async || (dir.entries().len() == 4).then_some(()).ok_or("unwritten".into())).await;

    let second = dir.serve(&model, "").await;
    second.process.logged("only reads it").await;
    first.process.signal("KILL");
    assert_hit(&second.generate(&one).await, &cold, "written with no clean exit");
    second.process.logged("now writes to it").await;
    let cold = second.generate(&other).await;
    stop(second).await;
    assert_hit(&dir.ask(&model, "", &other).await, &cold, "written by the second");
}

#[tokio::test]
async fn a_disk_that_takes_no_more_costs_no_reply() {
    let (model, dir, request) = (Folder::tiny("llama"), CacheDir::new(), greedy(prompt(70, 0), 4));
    let (serve, mut limited) = (Daemon::command(&dir.flag()), Command::new("sh"));
    limited.args(["-c", r#"ulimit -f 1; exec "$@""#, "sh"]).env_remove("RUST_LOG");
    limited.arg(serve.get_program()).args(serve.get_args()).arg(model.file(""));
    let daemon = Daemon::launch(&mut limited).await.ready().await;
    let cold = daemon.generate(&request).await;
    daemon.await_metrics(|metrics| faults(metrics, "failed_write") > 0).await;
    assert_hit(&daemon.generate(&request).await, &cold, "from the pool");
    stop(daemon).await;
    assert_eq!(dir.entries(), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn what_a_failed_row_may_have_read_leaves_the_disk() {
    let (model, dir, start) = (Folder::poisoned("llama"), CacheDir::new(), prompt(70, 0));
    let daemon = dir.serve(&model, "").await;
    daemon.generate(&greedy(start.clone(), 2)).await;
    let poisoned = [&start[..], &[POISON], &start].concat();
    daemon.try_generate(&greedy(poisoned, 2)).await.unwrap_err();
    stop(daemon).await;
    assert_eq!(dir.entries(), [] as [PathBuf; 0]);
}

#[tokio::test]
async fn the_models_of_a_config_file_share_one_limit_that_keeps_the_starts_of_prompts() {
    const LIMIT: u64 = 256 << 10;
    let (one, other) = (Folder::tiny("llama"), Folder::tiny("qwen3"));
    let server = "[server]\ncache_dir = 'cache'\ncache_size = '256KiB'\nctx_size = 2000\n";
    let file =
        ConfigFile::new(&[server, &model_table("a", &one, ""), &model_table("b", &other, "")]);
    let ask = |model: &str| adapters::picking(model, &greedy(prompt(1900, 0), 2));
    let daemon = file.serve().await;
    let cold = daemon.one_by_one(&[ask("a"), ask("b")]).await;
    assert_eq!(cached(&cold[1]), 0);
    stop(daemon).await;

    let inside = |dir: PathBuf| dir.read_dir().into_iter().flatten().map(|it| it.unwrap().path());
    let files = inside(file.beside("cache/prefix-cache")).flat_map(inside);
    let bytes: u64 = files.map(|it| it.metadata().unwrap().len().next_multiple_of(4096)).sum();
    assert!((LIMIT * 3 / 4..=LIMIT).contains(&bytes), "{bytes}");
    let reply = file.serve().await.generate(&ask("b")).await;
    assert!(cached(&reply) > 0);
    assert_identical(&reply, &cold[1], "a part from the disk");
}

#[tokio::test]
async fn mistakes_in_the_flags_are_named() {
    let model = Folder::tiny("llama");
    let in_a_file = format!("--cache-dir {}/cache", model.file(WEIGHTS).display());
    for (flags, parts) in [
        ("--cache-size 1GiB", ["--cache-size", "--cache-dir"]),
        ("--host-cache 900TiB", ["--host-cache", "of memory"]),
        (&in_a_file, ["--cache-dir", WEIGHTS]),
    ] {
        let mut command = slabserve(&format!("serve --port 0 --grpc-port 0 --device cpu {flags}"));
        let ended = Process::spawn(command.arg(model.file(""))).ended().await;
        assert_ne!(ended.code, Some(0));
        assert_mentions(&ended.stderr, &parts);
    }
}
