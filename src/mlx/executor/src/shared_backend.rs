//! One backend for all the models that are open on a thread, so that they share its workers or its
//! stream.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use anyhow::Result;
use slabserve_kernels::{Backend, BackendConfig};

thread_local! {
    /// The backend closes with the last of its models.
    static OPEN: RefCell<Weak<(BackendConfig, Backend)>> = const { RefCell::new(Weak::new()) };
}

/// Keeps the thread's backend open.
#[derive(Clone)]
pub struct SharedBackend(Rc<(BackendConfig, Backend)>);

impl SharedBackend {
    pub fn open(config: BackendConfig) -> Result<Self> {
        let kernels = |it: &BackendConfig| (it.device, it.tuned, it.threads);
        let open = OPEN.with_borrow(Weak::upgrade).filter(|it| kernels(&it.0) == kernels(&config));
        let open = match open {
            Some(open) => open,
            None => Rc::new((config, Backend::open(config)?)),
        };
        OPEN.set(Rc::downgrade(&open));
        Ok(Self(open))
    }

    pub fn backend(&self) -> &Backend {
        &self.0.1
    }
}

/// A model's hold on the backend. Dropped after the model's arrays, it returns their memory.
pub struct ReleaseOnDrop(pub SharedBackend);

impl Drop for ReleaseOnDrop {
    fn drop(&mut self) {
        _ = self.0.backend().release_memory();
    }
}
