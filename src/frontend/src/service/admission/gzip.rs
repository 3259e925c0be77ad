//! Expands a compressed body, and charges the call for each part as it grows.

use std::io::Read;

use flate2::bufread::MultiGzDecoder;

use super::Admission;
use crate::request::Failure;

const PART_BYTES: u64 = 64 << 10;

impl Admission {
    /// Returns `None` as soon as the result passes `limit`. It may be slow, so callers offload it.
    pub fn expand_gzip(
        &self,
        field: &str,
        compressed: &[u8],
        limit: usize,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let (mut decoder, mut bytes) = (MultiGzDecoder::new(compressed), Vec::new());
        loop {
            let read = decoder.by_ref().take(PART_BYTES).read_to_end(&mut bytes);
            match read
                .map_err(|error| Failure::invalid(field, format!("not valid gzip: {error}")))?
            {
                0 => return Ok(Some(bytes)),
                _ if bytes.len() > limit => return Ok(None),
                more => self.grow(more)?,
            }
        }
    }
}
