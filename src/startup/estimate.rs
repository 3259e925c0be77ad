//! What serving a model would take, on this machine or on another.

use std::path::Path;

use anyhow::Result;
use slabserve_engine::{DeviceMemory, DeviceProfile};
use slabserve_executor::{ExecutorConfig, LoadFormat};
use slabserve_kernels::Device;

use super::{EngineArgs, config, memory, open};

/// The machine to plan for.
#[derive(Clone, Copy, Debug)]
pub enum Machine {
    This,
    /// One with this many bytes free on the device of the flags. A GPU that they name is NVIDIA's.
    WithFreeMemory(usize),
    /// An idle Mac with this many bytes in all.
    Mac(usize),
}

/// It needs no weights, and no device but the one that it is asked to measure.
pub fn estimate(dir: &Path, args: &EngineArgs, machine: Machine) -> Result<String> {
    let device = args.hardware.device();
    let profile = match machine {
        Machine::Mac(bytes) => DeviceProfile::mac(bytes),
        Machine::WithFreeMemory(_) if !args.hardware.is_auto() => {
            config::profile(device, args.is_tuned())
        }
        Machine::This | Machine::WithFreeMemory(_) => config::own_profile(args)?,
    };
    let (config, mut executor) = args.resolve(&profile)?;
    executor = ExecutorConfig { threads: 1, load_format: LoadFormat::StoredOrRandom, ..executor };
    // A Mac's GPU costs nothing to open, and its own layouts give the very sizes that it will serve.
    if !(device.is_metal() && matches!(machine, Machine::This)) {
        (executor.device, executor.tuned) = (Device::Cpu, true);
    }
    let (model, draft) = open(dir, args, executor)?;
    let memory = match machine {
        Machine::This => memory::measure(device)?,
        Machine::WithFreeMemory(free) => DeviceMemory { total: free, available: free },
        Machine::Mac(bytes) => memory::of_mac(bytes),
    };
    let memory = args.tiers.memory_left(device, memory)?;
    let builder = args.builder(config, &profile, &model, draft.as_ref(), memory)?;
    Ok(builder.estimate()?.to_string())
}
