//! Fetches the header of a GGUF file, and little of what follows it.

use anyhow::Result;
use futures_util::StreamExt;

use super::remote::Remote;
use crate::gguf::{Header, header_only};

/// Most headers are a vocabulary of a few megabytes. Those of later splits are far smaller.
const FIRST_REQUEST_BYTES: u64 = 1 << 18;
const GROWTH: u64 = 8;

/// This counts dropped connections.
const MAX_RETRIES: u32 = 3;

/// Returns a file that stands in for the whole one, of `size` bytes. A header does not state its
/// length, so ever longer ranges are asked for until one holds it.
pub async fn fetch_header(
    remote: &Remote<'_>,
    commit: &str,
    name: &str,
    size: u64,
) -> Result<Vec<u8>> {
    let mut wanted = size.min(FIRST_REQUEST_BYTES);
    loop {
        let start = fetch_start(remote, commit, name, wanted).await?;
        match Header::read(&start[..], size) {
            Err(error) if Header::is_cut_short(&error) && wanted < size => {
                wanted = size.min(wanted * GROWTH);
            }
            header => return Ok(header_only(&start[..header?.bytes as usize], size)),
        }
    }
}

/// The range starts at zero, so a mirror that ignores it still sends the right bytes.
async fn fetch_start(remote: &Remote<'_>, commit: &str, name: &str, bytes: u64) -> Result<Vec<u8>> {
    let mut retries = 0;
    'request: loop {
        let reply = remote.read(commit, name, Some(0..bytes)).await?;
        let (mut start, (_, mut chunks)) = (Vec::new(), reply.map_err(|it| remote.explain(it))?);
        while (start.len() as u64) < bytes
            && let Some(chunk) = chunks.next().await
        {
            if chunk.is_err() && retries < MAX_RETRIES {
                retries += 1;
                continue 'request;
            }
            start.extend_from_slice(chunk.map_err(|it| remote.explain(it))?.as_ref());
        }
        return Ok(start);
    }
}
