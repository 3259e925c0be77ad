//! What the NVIDIA card can do, as its driver reports it and `SLABSERVE_CUDA_CAP` limits it.

use std::ffi::c_int;
use std::sync::OnceLock;

use anyhow::{Context, Result};

use super::driver::device_attribute;

/// Makes a card run the kernels of a lesser one, so that one card can test them all.
const CAP_VARIABLE: &str = "SLABSERVE_CUDA_CAP";

/// These are values of `CUdevice_attribute`.
const MULTIPROCESSOR_COUNT: c_int = 16;
const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
const COMPUTE_CAPABILITY_MINOR: c_int = 76;
const MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_int = 97;

/// What the driver keeps of each block's shared memory.
const RESERVED_SHARED_BYTES: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Card {
    /// The compute capability that the kernels are compiled for, such as 86 for sm_86.
    pub arch: usize,
    /// The most shared memory that a thread block can have.
    pub shared_bytes: usize,
    pub multiprocessors: usize,
    /// The card's own architecture is later than `arch`.
    pub is_capped: bool,
}

impl Card {
    pub const AMPERE: usize = 80;
    pub const ADA: usize = 89;
    pub const HOPPER: usize = 90;

    pub fn get() -> Result<Self> {
        static KNOWN: OnceLock<Card> = OnceLock::new();
        #[cfg(test)]
        if let Some(card) = super::recording::card() {
            return Ok(card);
        }
        if let Some(&card) = KNOWN.get() {
            return Ok(card);
        }
        let mut card = Self {
            arch: 10 * device_attribute(COMPUTE_CAPABILITY_MAJOR)?
                + device_attribute(COMPUTE_CAPABILITY_MINOR)?,
            shared_bytes: device_attribute(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            multiprocessors: device_attribute(MULTIPROCESSOR_COUNT)?,
            is_capped: false,
        };
        if let Some(cap) = std::env::var_os(CAP_VARIABLE).filter(|cap| !cap.is_empty()) {
            card = card.capped(&cap.to_string_lossy())?;
            let (arch, kibibytes) = (card.arch, card.shared_bytes >> 10);
            tracing::info!("{CAP_VARIABLE} limits the kernels to sm_{arch} and {kibibytes} KiB");
        }
        Ok(*KNOWN.get_or_init(|| card))
    }

    /// Whether it has `wgmma`, which no later generation kept.
    pub fn is_hopper(self) -> bool {
        self.arch == Self::HOPPER && !self.is_capped
    }

    /// The shared memory that each of this many blocks on one multiprocessor can have.
    pub fn shared_bytes_of(self, blocks: usize) -> usize {
        (self.shared_bytes + RESERVED_SHARED_BYTES) / blocks - RESERVED_SHARED_BYTES
    }

    fn capped(self, cap: &str) -> Result<Self> {
        let parse = || {
            let (arch, kibibytes) = cap.split_once(',')?;
            Some((arch.parse().ok()?, kibibytes.parse::<usize>().ok()?.checked_mul(1 << 10)?))
        };
        let (arch, shared_bytes) = parse().with_context(|| {
            format!(
                "{CAP_VARIABLE} must be an architecture and KiB of shared memory, such as 86,99, \
                 not {cap:?}"
            )
        })?;
        Ok(Self {
            arch: self.arch.min(arch),
            shared_bytes: self.shared_bytes.min(shared_bytes),
            is_capped: arch < self.arch,
            ..self
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cap_lowers_the_limits_and_never_raises_them() {
        let h100 =
            Card { arch: 90, shared_bytes: 227 << 10, multiprocessors: 132, is_capped: false };
        let a10 = Card { arch: 86, shared_bytes: 99 << 10, is_capped: true, ..h100 };
        assert_eq!(h100.capped("86,99").unwrap(), a10);
        assert_eq!(h100.capped("120,500").unwrap(), h100);
        for bad in ["86", "8.6,99", "86,99KiB", "86,-1"] {
            assert!(h100.capped(bad).unwrap_err().to_string().contains("such as 86,99"));
        }
    }
}
