//! How much memory a device has free.

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use slabserve_engine::DeviceMemory;
use slabserve_kernels::{Device, free_gpu_memory};
use sysinfo::{Pid, Process, ProcessesToUpdate, System};

pub fn measure(device: Device) -> Result<DeviceMemory> {
    ensure!(
        device == Device::Cpu || Device::best() == Device::Gpu,
        "there is no GPU to measure: give `slabserve estimate` the card's memory, as in \
         `--memory 80GiB`, or pass `--device cpu`"
    );
    match device {
        Device::Cpu => host_memory(),
        Device::Gpu if device.is_metal() => {
            // What other programs have wired, or macOS has compressed, cannot be had.
            let (total, host) = (free_gpu_memory()?, host_memory()?);
            Ok(DeviceMemory { total, available: total.min(host.available) })
        }
        Device::Gpu => free_gpu_memory().map(|free| DeviceMemory { total: free, available: free }),
    }
}

/// What Metal lets one program use on an idle Mac with this much memory in all. macOS 26 can allow more.
pub fn of_mac(bytes: usize) -> DeviceMemory {
    let working_set = if bytes <= 32 << 30 { bytes / 3 * 2 } else { bytes / 4 * 3 };
    DeviceMemory { total: working_set, available: working_set }
}

/// The memory of the machine, or of the process's cgroup if that is less.
pub fn total_host_memory() -> Result<ByteSize> {
    Ok(ByteSize(host_memory()?.total as u64))
}

fn host_memory() -> Result<DeviceMemory> {
    let mut system = System::new()?;
    system.refresh_memory();
    let (mut total, mut available) = (system.total_memory(), system.available_memory());
    // The system's own figure is that of the root cgroup: a container's, but not a service's.
    let pid = Pid::from_u32(std::process::id());
    _ = system.refresh_processes(ProcessesToUpdate::Some(&[pid]), false);
    let own = system.process(pid).and_then(Process::cgroup_limits);
    for cgroup in own.into_iter().chain(system.cgroup_limits()) {
        // A cgroup's own figure for free memory counts cached files as used.
        total = total.min(cgroup.total_memory);
        available = available.min(total.saturating_sub(cgroup.rss));
    }
    Ok(DeviceMemory { total: total as usize, available: available as usize })
}
