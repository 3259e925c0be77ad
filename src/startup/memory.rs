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
        Device::Gpu => free_gpu_memory().map(|free| DeviceMemory { total: free, available: free }),
    }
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
