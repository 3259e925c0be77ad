//! Bounds the memory of decoded images, which every open request keeps until it ends.
//!
//! The queue limit does not bound that memory: a file of a few bytes can become 13 MB of tiles.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use bytesize::ByteSize;

use crate::request::{Failure, Image, ImageInput, TenantId};

pub struct HeldImages {
    limit: ByteSize,
    prompts: Mutex<Vec<Holding>>,
}

/// One prompt's images. They are dropped together, so the first shows whether all are still held.
struct Holding {
    tenant: TenantId,
    first: Weak<Image>,
    bytes: u64,
}

impl HeldImages {
    pub fn new(limit: ByteSize) -> Self {
        Self { limit, prompts: Mutex::default() }
    }

    /// Runs before a prompt's files are decoded, so a lone prompt of any size is admitted. A tenant
    /// may always use an equal share, or one tenant's flood would get everyone else refused.
    pub fn check_room(&self, tenant: TenantId) -> Result<(), Failure> {
        let mut by_tenant = BTreeMap::<_, u64>::new();
        for holding in self.still_held().iter() {
            *by_tenant.entry(holding.tenant).or_default() += holding.bytes;
        }
        let limit = self.limit.as_u64();
        let has_more_than_part =
            by_tenant.get(&tenant).is_some_and(|&own| own > limit / by_tenant.len() as u64);
        if has_more_than_part && by_tenant.values().sum::<u64>() > limit {
            return Err(Failure::ImagesFull { limit: self.limit });
        }
        Ok(())
    }

    /// Charges `images` to the tenant until they are dropped.
    pub fn add(&self, tenant: TenantId, images: &[ImageInput]) {
        let Some(first) = images.first().map(|it| Arc::downgrade(&it.image)) else { return };
        let frames = images.iter().flat_map(|it| &it.image.frames);
        let bytes = frames.map(|frame| frame.len() as u64).sum();
        self.still_held().push(Holding { tenant, first, bytes });
    }

    fn still_held(&self) -> MutexGuard<'_, Vec<Holding>> {
        let mut prompts = self.prompts.lock().expect("nothing panics under this lock");
        prompts.retain(|holding| holding.first.strong_count() > 0);
        prompts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_the_limit_only_a_tenant_with_more_than_its_part_is_refused() {
        let held = HeldImages::new(ByteSize(100));
        let hold = |tenant, bytes| {
            let frames = vec![vec![0; bytes]];
            let image = Image { width: 1, height: 1, frames, colours: [[0.0; 3]; 2] }.into();
            let images = [ImageInput { image, digest: [0; 32], tokens: 0..1, grid: None }];
            held.add(TenantId(tenant), &images);
            images
        };
        let have_room = || [0, 1, 2].map(|tenant| held.check_room(TenantId(tenant)).is_ok());
        let _large = hold(0, 90);
        assert_eq!(have_room(), [true; 3]);
        let small = hold(1, 20);
        assert_eq!(have_room(), [false, true, true]);
        drop(small);
        assert_eq!(have_room(), [true; 3]);
    }
}
