//! The prebuilt MLX: a local copy, or Apple's wheel unpacked where it outlives `target/`.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::SystemTime;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

use crate::macos;

const VERSION: &str = "0.32.2";

const NEED_PIP: &str = "slabserve fetches the prebuilt MLX with pip: install Python 3 and pip \
    (`apt install python3-pip`, `dnf install python3-pip`), or set MLX_DIR to an unpacked MLX wheel";

struct Wheel {
    /// The name of a file in `wheels/`.
    flavour: &'static str,
    /// Sets its folder apart from those of the other wheels for the same processor.
    name: String,
    /// The platform tags that pip may choose from.
    platforms: Vec<String>,
}

/// Returns the `mlx` folder, which holds `include` and `lib`.
pub fn locate() -> Result<PathBuf> {
    println!("cargo::rerun-if-env-changed=MLX_DIR");
    if let Some(dir) = path_from_env("MLX_DIR") {
        return local_copy(&dir);
    }
    let arch = env::var("CARGO_CFG_TARGET_ARCH")?;
    let wheel = wheel_for_target(&arch)?;
    let data = path_from_env("XDG_DATA_HOME")
        .or_else(|| Some(env::home_dir()?.join(".local/share")))
        .context("there is no home folder to keep MLX in: set XDG_DATA_HOME or MLX_DIR")?;
    let dir = data.join(format!("slabserve/mlx-{VERSION}-{}-{arch}", wheel.name));
    if !dir.exists() {
        install(&wheel, &dir)?;
    }
    Ok(dir.join("mlx"))
}

/// The shared library in an `mlx` folder.
pub fn file_in(mlx: &Path) -> Result<PathBuf> {
    let is_mac = env::var("CARGO_CFG_TARGET_OS")? == "macos";
    Ok(mlx.join(if is_mac { "lib/libmlx.dylib" } else { "lib/libmlx.so" }))
}

fn path_from_env(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn local_copy(dir: &Path) -> Result<PathBuf> {
    ensure!(dir.is_absolute(), "MLX_DIR must be an absolute path, not {}", dir.display());
    for mlx in [dir.join("mlx"), dir.to_owned()] {
        let Ok(header) = fs::read_to_string(mlx.join("include/mlx/version.h")) else { continue };
        let part = |name: &str| {
            let prefix = format!("#define MLX_VERSION_{name} ");
            header.lines().find_map(|line| line.strip_prefix(&prefix)).unwrap_or("?")
        };
        let found = ["MAJOR", "MINOR", "PATCH"].map(part).join(".");
        ensure!(found == VERSION, "MLX_DIR holds MLX {found}, but slabserve needs {VERSION}");
        return Ok(mlx);
    }
    bail!("MLX_DIR ({}) holds no mlx/include: unpack an MLX {VERSION} wheel there", dir.display())
}

fn wheel_for_target(arch: &str) -> Result<Wheel> {
    let os = env::var("CARGO_CFG_TARGET_OS")?;
    let cuda = cfg!(feature = "cuda");
    match (os.as_str(), arch) {
        ("linux", "x86_64" | "aarch64") => {
            ensure_glibc()?;
            let glibc = ["2_35", "2_28", "2_27", "2_18", "2_17", "2_12"];
            let tags = glibc.map(|version| format!("manylinux_{version}_{arch}"));
            let flavour = if cuda { "cuda" } else { "cpu" };
            Ok(Wheel { flavour, name: flavour.into(), platforms: tags.into() })
        }
        ("macos", "aarch64") if !cuda => {
            let version = macos_version()?;
            let major = macos::wheel_for(&version).with_context(|| {
                format!("the prebuilt MLX needs macOS 14 or later; this build is for {version:?}")
            })?;
            let platforms = vec![format!("macosx_{major}_0_arm64")];
            Ok(Wheel { flavour: "metal", name: format!("metal-{major}"), platforms })
        }
        _ => bail!(
            "there is no prebuilt MLX for {os} on {arch} with these features: \
             slabserve runs on Linux (CPU or `cuda`) and on Apple silicon"
        ),
    }
}

/// The oldest macOS that the binary must run on: the one that is asked for, or else this Mac's.
fn macos_version() -> Result<String> {
    println!("cargo::rerun-if-env-changed=MACOSX_DEPLOYMENT_TARGET");
    if let Some(asked) = env::var("MACOSX_DEPLOYMENT_TARGET").ok().filter(|it| !it.is_empty()) {
        return Ok(asked);
    }
    let output = Command::new("sw_vers").arg("-productVersion").output();
    let output = output.context("this is not a Mac: set MACOSX_DEPLOYMENT_TARGET, as to 14.0")?;
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// pip is told the platform, so it does not check this itself.
fn ensure_glibc() -> Result<()> {
    const NEED: &str =
        "the prebuilt MLX needs glibc 2.35 or later, as in Debian 12 or Ubuntu 22.04";
    ensure!(env::var("CARGO_CFG_TARGET_ENV")? == "gnu", NEED);
    let Ok(output) = Command::new("getconf").arg("GNU_LIBC_VERSION").output() else {
        return Ok(());
    };
    let found = String::from_utf8_lossy(&output.stdout);
    let version: Vec<u32> =
        found.trim().split([' ', '.']).filter_map(|part| part.parse().ok()).collect();
    ensure!(version.is_empty() || version[..] >= [2, 35][..], "{NEED}; this is {}", found.trim());
    Ok(())
}

fn install(Wheel { flavour, platforms, .. }: &Wheel, dir: &Path) -> Result<()> {
    let has_pip = |python: &&str| {
        let probe = Command::new(python).args(["-m", "pip", "--version"]).output();
        probe.is_ok_and(|output| output.status.success())
    };
    let python = ["python3", "python"].into_iter().find(has_pip).context(NEED_PIP)?;

    // Renamed into place last, so that a folder that exists is complete.
    let staging = dir.with_added_extension(process::id().to_string());
    let output = Command::new(python)
        .args(["-m", "pip", "install", "--no-deps", "--no-compile", "--only-binary=:all:"])
        .args(["--python-version=3.12", "--require-hashes", "--requirement"])
        .arg(format!("wheels/{flavour}.txt"))
        .args(platforms.iter().map(|tag| format!("--platform={tag}")))
        .arg("--target")
        .arg(&staging)
        .output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "pip could not fetch MLX (or set MLX_DIR):\n{stderr}");
    // Cargo takes a watched file that is newer than this script's start for a change, and rebuilds.
    fs::File::open(file_in(&staging.join("mlx"))?)?.set_modified(SystemTime::UNIX_EPOCH)?;
    match fs::rename(&staging, dir) {
        Err(_) if dir.exists() => Ok(fs::remove_dir_all(&staging)?), // Another build was first.
        renamed => renamed.with_context(|| format!("could not create {}", dir.display())),
    }
}
