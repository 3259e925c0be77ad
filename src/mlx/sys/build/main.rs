//! Installs the prebuilt MLX, then compiles its C API and our bridge against it.

mod c_api;
mod library;
mod macos;

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

const NEED_COMPILER: &str = "slabserve needs a C++20 compiler: install GCC 11 or later \
    (`apt install g++`, `dnf install gcc-c++`) or, on macOS, run `xcode-select --install`";

fn main() {
    if let Err(error) = build() {
        for line in format!("{error:#}").lines() {
            println!("cargo::error={line}");
        }
    }
}

fn build() -> Result<()> {
    println!("cargo::rerun-if-changed=native");
    println!("cargo::rerun-if-changed=wheels");
    let out = PathBuf::from(env::var("OUT_DIR")?);

    let mut native = cc::Build::new();
    // In strict C++20, libc++'s <complex> can find no INFINITY in Apple's headers.
    native.cpp(true).std("gnu++20");
    // On Arm, GCC would print a note for each file about a change that it made in version 10.
    native.flag("-Wno-psabi");
    native.opt_level(2).debug(false).warnings(false).define("NDEBUG", None);
    let compiler = native.try_get_compiler().context(NEED_COMPILER)?;
    ensure!(compiler.to_command().arg("--version").output().is_ok(), NEED_COMPILER);
    if env::var("CARGO_CFG_TARGET_OS")? == "macos" {
        native.flag("-mmacosx-version-min=14.0");
    }

    let mlx = library::locate()?;
    let c_api = c_api::fetch(&out)?;
    native
        .includes([&mlx.join("include"), &c_api, Path::new("native")])
        .file(single_unit(&c_api, &out)?)
        .files(["native/cpu_node.cpp", "native/cuda_node.cpp", "native/gaps.cpp"])
        .file("native/in_place.cpp")
        .try_compile("mlxc")
        .context(NEED_COMPILER)?;

    let lib = mlx.join("lib");
    // If the library is deleted, the next build fetches it again.
    println!("cargo::rerun-if-changed={}", library::file_in(&mlx)?.display());
    println!("cargo::rustc-link-search=native={}", lib.display());
    println!("cargo::rustc-link-lib=dylib=mlx");
    println!("cargo::metadata=lib_dir={}", lib.display());
    Ok(())
}

/// One file that includes the whole C API, so that MLX's headers are parsed once.
fn single_unit(c_api: &Path, out: &Path) -> Result<PathBuf> {
    let mut includes = Vec::new();
    for entry in fs::read_dir(c_api.join("mlx/c"))? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if name.ends_with(".cpp") {
            includes.push(format!("#include \"mlx/c/{name}\"\n"));
        }
    }
    includes.sort();
    let unit = out.join("c_api.cpp");
    fs::write(
        &unit,
        format!("#include \"environment.h\"\n#include \"format.h\"\n{}", includes.concat()),
    )?;
    Ok(unit)
}
