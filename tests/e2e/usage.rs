//! Usage under `--state-dir`, when the process is killed and when the disk is full.

use serde_json::{Value, json};
use slabserve_frontend::service::UsageLog;

use crate::harness::{ConfigFile, Daemon, Folder, eventually, model_table, prompt};

/// Each call takes 25 tokens, so the fourth uses up the budget.
fn config(model: &Folder) -> ConfigFile {
    let rest = "[server]\nstate_dir = 'state'\n[tenants.a]\nkeys = 'sk-a'\ntokens_per_day = 100";
    ConfigFile::new(&[&model_table("chat", model, "kv_tokens = 256"), rest])
}

async fn ask(daemon: &Daemon) -> u16 {
    let body = json!({"prompt": prompt(20, 0), "max_tokens": 5, "ignore_eos": true});
    let call = daemon.posting("/v1/completions").bearer_auth("sk-a").json(&body);
    call.send().await.unwrap().status().as_u16()
}

/// The requests, the prompt tokens and the completion tokens of all days.
async fn usage(daemon: &Daemon) -> [u64; 3] {
    let response = daemon.getting("/v1/usage").bearer_auth("sk-a").send().await.unwrap();
    let rows = response.json::<Value>().await.unwrap()["data"].take();
    ["requests", "prompt_tokens", "completion_tokens"]
        .map(|field| rows.as_array().unwrap().iter().map(|row| row[field].as_u64().unwrap()).sum())
}

/// Kills the daemon once it has written this many completion tokens unasked.
async fn kill_once_written(mut daemon: Daemon, config: &ConfigFile, tokens: u64) {
    let (log, dates) =
        (UsageLog::open(&config.beside("state")).unwrap(), ["2000-01-01", "9000-01-01"]);
    let [start, end] = dates.map(|date| date.parse().unwrap());
    eventually(async || {
        let rows = log.rows(&(start..=end), None).unwrap();
        let written: u64 = rows.values().map(|counts| counts.completion_tokens).sum();
        (written == tokens).then_some(()).ok_or(format!("{written} tokens are written"))
    })
    .await;
    daemon.process.signal("KILL");
    assert_eq!(daemon.process.ended().await.code, None);
}

#[tokio::test]
async fn usage_and_the_days_budget_survive_a_kill_and_a_shutdown() {
    let model = Folder::tiny("llama");
    let config = config(&model);
    let daemon = config.serve().await;
    assert_eq!([ask(&daemon).await, ask(&daemon).await], [200; 2]);
    kill_once_written(daemon, &config, 10).await;

    let mut daemon = config.serve().await;
    assert_eq!(usage(&daemon).await, [2, 40, 10]);
    assert_eq!([ask(&daemon).await, ask(&daemon).await], [200; 2]);
    daemon.process.terminate();
    assert_eq!(daemon.process.ended().await.code, Some(0));

    let daemon = config.serve().await;
    assert_eq!((ask(&daemon).await, usage(&daemon).await), (429, [4, 80, 20]));
}

/// A limit of zero on the size of files makes every write fail, as a full disk does.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_stops_neither_a_start_nor_serving_and_loses_nothing_once_there_is_room() {
    let model = Folder::tiny("llama");
    let config = config(&model);
    let (serve, mut limited) = (config.command(""), std::process::Command::new("sh"));
    limited.args(["-c", "ulimit -S -f 0 && exec \"$@\"", "sh"]).env_remove("RUST_LOG");
    limited.arg(serve.get_program()).args(serve.get_args());
    let daemon = Daemon::launch(&mut limited).await.ready().await;
    let (_, most) = rlimit::Resource::FSIZE.get().unwrap();
    let limit = |bytes| {
        rlimit::prlimit(
            daemon.process.id() as _,
            rlimit::Resource::FSIZE,
            Some((bytes, most)),
            None,
        )
        .unwrap()
    };
    let logged = async |line: &str, times| {
        eventually(async || match daemon.process.log() {
            log if log.matches(line).count() == times => Ok(()),
            log => Err(log),
        })
        .await
    };
    // The first round finds no table yet, and the second finds one.
    for round in 1..=2 {
        limit(0);
        assert_eq!(ask(&daemon).await, 200);
        logged("cannot write usage", round).await;
        assert_eq!((ask(&daemon).await, usage(&daemon).await[2]), (200, 10 * round as u64));
        daemon.await_health(200).await;
        limit(most);
        logged("usage is being written again", round).await;
    }
    kill_once_written(daemon, &config, 20).await;
    assert_eq!(usage(&config.serve().await).await, [4, 80, 20]);
}
