//! The step sizes that run. On a GPU, a size that has not been seen before is slow.

use slabserve_kernels::Device;

/// A matmul's cost grows in tiles of about this many rows, so padding to it is nearly free.
const TILE: usize = 64;

pub struct Buckets(Vec<usize>);

impl Buckets {
    pub fn new(device: Device, step_tokens: usize) -> Self {
        if device == Device::Cpu {
            return Self(Vec::new());
        }
        let next = |&size: &usize| {
            let stride = if size < TILE { size } else { TILE.max(size.next_power_of_two() / 16) };
            Some(size + stride)
        };
        let sizes = std::iter::successors(Some(1), next).take_while(|&size| size < step_tokens);
        Self(sizes.chain([step_tokens]).collect())
    }

    /// The smallest bucket that holds `count`; `count` itself on a CPU.
    pub fn pad(&self, count: usize) -> usize {
        self.0.iter().copied().find(|&size| size >= count).unwrap_or(count)
    }

    pub fn sizes(&self) -> &[usize] {
        &self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn m3_gpu_steps_come_in_few_sizes_with_little_padding() {
        let buckets = Buckets::new(Device::Gpu, 2048);
        assert!(buckets.sizes().len() <= 32, "{:?}", buckets.sizes());
        for count in 1..=2048 {
            let padded = buckets.pad(count);
            assert!(buckets.sizes().contains(&padded));
            assert!((count..count + TILE.max(count / 8)).contains(&padded), "{count} to {padded}");
        }
        assert_eq!(Buckets::new(Device::Gpu, 5).sizes(), [1, 2, 4, 5]);
        assert_eq!(Buckets::new(Device::Cpu, 256).pad(37), 37);
    }
}
