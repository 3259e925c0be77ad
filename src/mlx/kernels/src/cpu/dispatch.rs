//! Dispatches from what is known only at run time to code that is compiled for it.

use std::sync::LazyLock;

use pulp::Simd;
#[cfg(target_arch = "aarch64")]
pub use pulp::aarch64::{Neon as Vectors, Neon as WideVectors};
#[cfg(target_arch = "x86_64")]
pub use pulp::x86::{V3 as Vectors, V4 as WideVectors};

/// AVX-512, in which a panel's row is one vector. It gives the same bits as AVX2.
#[inline(always)]
pub fn wide_vectors() -> Option<WideVectors> {
    static ALLOWED: LazyLock<bool> =
        LazyLock::new(|| std::env::var_os("SLABSERVE_AVX512").is_none_or(|value| value != "0"));
    WideVectors::try_new().filter(|_| cfg!(target_arch = "x86_64") && *ALLOWED)
}

/// The `FnOnce` bound matters: a closure of another kind is called through a shim, which is not
/// inlined and so is compiled without the instruction set.
#[inline(always)]
pub fn with_features<S: Simd, Output>(simd: S, body: impl FnOnce() -> Output) -> Output {
    simd.vectorize(body)
}

/// Replaces `std::array::from_fn`, which is not always inlined and then spills the vector
/// registers.
#[inline(always)]
pub fn from_fn<T: Copy, const N: usize>(make: impl Fn(usize) -> T) -> [T; N] {
    let mut all = [make(0); N];
    let mut index = 1;
    while index < N {
        all[index] = make(index);
        index += 1;
    }
    all
}

/// Runs the body compiled for AVX2 and FMA, or for NEON, if this processor has them.
/// Only what is inlined into the body gains from it.
macro_rules! vectorized {
    (|$simd:ident| $body:expr) => {
        match $crate::cpu::Vectors::try_new() {
            Some($simd) => $crate::cpu::with_features(
                $simd,
                #[inline(always)]
                || $body,
            ),
            None => {
                let $simd = pulp::Scalar;
                $body
            }
        }
    };
}

/// Like `vectorized!`, but with AVX-512 too. It adds a copy of the body, so it is for hot loops.
macro_rules! widest {
    (|$simd:ident| $body:expr) => {
        match $crate::cpu::wide_vectors() {
            Some($simd) => $crate::cpu::with_features(
                $simd,
                #[inline(always)]
                || $body,
            ),
            None => $crate::cpu::vectorized!(|$simd| $body),
        }
    };
}

/// Runs the body with a name for the `Stored` type of a `Float`.
macro_rules! with_stored {
    ($float:expr, |$stored:ident| $body:expr) => {
        match $float {
            $crate::Float::F32 => {
                type $stored = f32;
                $body
            }
            $crate::Float::Bf16 => {
                type $stored = half::bf16;
                $body
            }
            $crate::Float::F16 => {
                type $stored = half::f16;
                $body
            }
        }
    };
}

/// Runs the body with a row count of at most `MAX_TILE_ROWS` as a constant.
macro_rules! with_tile_rows {
    ($count:expr, |$rows:ident| $body:expr) => {
        with_tile_rows!($count, $rows, $body, 1 2 3 4 5 6)
    };
    ($count:expr, $rows:ident, $body:expr, $($each:literal)*) => {
        match $count {
            $($each => { const $rows: usize = $each; $body })*
            count => unreachable!("a tile of {count} rows"),
        }
    };
}

pub(crate) use {vectorized, widest, with_stored, with_tile_rows};
