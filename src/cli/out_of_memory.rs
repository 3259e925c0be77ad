//! Says what to do when a device runs out of memory while a model loads.

use anyhow::{Error, anyhow};

/// How CUDA, Metal, MLX and the system say it, in lower case.
const SIGNS: [&str; 7] = [
    "out of memory",
    "out_of_memory",
    "insufficient memory",
    "unable to allocate",
    "attempting to allocate",
    "bad_alloc",
    "cannot allocate memory",
];

const ADVICE: &str = "the device ran out of memory while the model was loading. Stop other programs \
    that use it, lower --gpu-memory-utilization or --batch-size, or shrink the model with --quantize \
    q4. `slabserve estimate` says what it needs";

/// Replaces MLX's message, which names its own source files, and keeps the context above it.
pub fn explain(error: Error) -> Error {
    let causes = Vec::from_iter(error.chain().map(ToString::to_string));
    let is_sign = |cause: &String| SIGNS.iter().any(|sign| cause.to_lowercase().contains(sign));
    let Some(at) = causes.iter().position(is_sign) else { return error };
    tracing::debug!("{error:#}");
    causes[..at].iter().rev().cloned().fold(anyhow!(ADVICE), Error::context)
}

#[cfg(test)]
mod tests {
    use mlx_rs::error::Exception;

    use super::*;

    #[test]
    fn each_allocators_failure_becomes_advice_with_no_source_path() {
        for raw in [
            "cudaMallocAsync(&data, size, stream) failed: out of memory at /src/array.cpp:352",
            "Cannot allocate memory (os error 12)",
            "cuLaunchKernel failed: CUDA_ERROR_OUT_OF_MEMORY",
            "[metal::malloc] Attempting to allocate 9 bytes at /src/array.cpp:352",
            "[malloc] Unable to allocate 9 bytes. at /src/array.cpp:352",
        ] {
            let error = Error::from(Exception::custom(raw)).context("inner").context("outer");
            assert_eq!(format!("{:#}", explain(error)), format!("outer: inner: {ADVICE}"));
        }
    }

    #[test]
    fn other_errors_stay_as_they_are() {
        let error = anyhow!("no tensor").context("cannot load");
        assert_eq!(format!("{:#}", explain(error)), "cannot load: no tensor");
    }
}
