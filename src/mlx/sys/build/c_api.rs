//! The source of MLX's C API, which ships inside the published `mlx-sys` crate.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Its own workspace, so that our `[patch]` does not apply and cargo fetches the real crate.
const HELPER_MANIFEST: &str = r#"
[package]
name = "fetch-mlx-c"
version = "0.0.0"
edition = "2024"

[lib]
path = "unused.rs"

[dependencies]
mlx-sys = { version = "=0.7.0", default-features = false }

[workspace]
"#;

/// Returns the folder that holds `mlx/c`.
pub fn fetch(out: &Path) -> Result<PathBuf> {
    let manifest = out.join("Cargo.toml");
    fs::write(&manifest, HELPER_MANIFEST)?;
    let metadata = metadata(&manifest, &["--offline"]).or_else(|_| metadata(&manifest, &[]))?;
    let crate_manifest = (metadata["packages"].as_array().into_iter().flatten())
        .find(|package| package["name"] == "mlx-sys")
        .and_then(|package| package["manifest_path"].as_str())
        .context("cargo did not report where the mlx-sys crate is")?;
    Ok(Path::new(crate_manifest).with_file_name("src/mlx-c"))
}

fn metadata(manifest: &Path, flags: &[&str]) -> Result<serde_json::Value> {
    let output = Command::new(env::var("CARGO")?)
        .args(["metadata", "--format-version=1", "--filter-platform", &env::var("TARGET")?])
        .args(flags)
        .arg("--manifest-path")
        .arg(manifest)
        .output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "could not fetch MLX's C API:\n{stderr}");
    Ok(serde_json::from_slice(&output.stdout)?)
}
