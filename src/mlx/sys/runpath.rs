//! The build script of every crate that links MLX: a dependency cannot set its user's library path.

pub fn main() {
    let lib = std::env::var("DEP_MLX_LIB_DIR").expect("mlx-sys is a direct dependency");
    println!("cargo::rerun-if-env-changed=DEP_MLX_LIB_DIR");
    // `-Wl,` would split the path at any comma.
    for arg in ["-Xlinker", "-rpath", "-Xlinker", &lib] {
        println!("cargo::rustc-link-arg={arg}");
    }
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // A RUNPATH yields to LD_LIBRARY_PATH, so one binary can use the CPU or the CUDA library.
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags");
        // The CUDA library needs the driver, which a build machine may lack.
        println!("cargo::rustc-link-arg=-Wl,--allow-shlib-undefined");
    }
}
