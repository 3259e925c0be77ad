//! Which requests may share cached prompts.

use sha2::{Digest, Sha256};

use super::Caller;
use crate::request::Failure;

const MAX_SALT_BYTES: usize = 1024;

/// The engine keeps tenants apart. Within a tenant, this scope separates cache salts and isolated
/// keys.
pub fn cache_scope(caller: &Caller, salt: Option<&str>) -> Result<[u8; 32], Failure> {
    let scope = salt_scope(salt)?;
    Ok(caller.isolated_key.map_or(scope, |key| Sha256::digest([key, scope].concat()).into()))
}

/// Requests without a salt share the scope of all zeros, to which no known salt hashes.
fn salt_scope(salt: Option<&str>) -> Result<[u8; 32], Failure> {
    match salt {
        None => Ok([0; 32]),
        Some(salt) if salt.len() > MAX_SALT_BYTES => {
            let problem = format!("{} bytes, but the limit is {MAX_SALT_BYTES}", salt.len());
            Err(Failure::invalid("cache_salt", problem))
        }
        Some(salt) => Ok(Sha256::digest(salt).into()),
    }
}
