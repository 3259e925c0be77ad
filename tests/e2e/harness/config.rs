//! A config file in a folder of its own, for a test to rewrite.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use super::{Daemon, eventually};

pub struct ConfigFile(TempDir);

pub fn model_table(name: &str, folder: impl AsRef<Path>, more: &str) -> String {
    format!("[models.{name}]\nmodel = {:?}\n{more}\n", folder.as_ref())
}

impl ConfigFile {
    pub fn new(tables: &[&str]) -> Self {
        let file = Self(TempDir::new().unwrap());
        file.write(tables);
        file
    }

    pub fn beside(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, flags: &str) -> Command {
        let mut command = Daemon::command(flags);
        command.arg("--config").arg(self.beside("config.toml"));
        command
    }

    pub async fn serve(&self) -> Daemon {
        Daemon::launch(&mut self.command("")).await.ready().await
    }

    /// Resolves once the daemon has applied the file or refused it, and returns what it logged.
    pub async fn reload(&self, daemon: &Daemon, tables: &[&str]) -> String {
        let before = daemon.process.log().len();
        self.write(tables);
        daemon.process.signal("HUP");
        eventually(async || match daemon.process.log().split_off(before) {
            log if log.contains("reloaded the models") || log.contains("keeping the old") => {
                Ok(log)
            }
            log => Err(log),
        })
        .await
    }

    fn write(&self, tables: &[&str]) {
        std::fs::write(self.beside("config.toml"), tables.concat()).unwrap();
    }
}
