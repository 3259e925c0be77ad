//! Which requests may share cached prompts and stored responses.

use sha2::{Digest, Sha256};

use super::Caller;
use crate::request::{Failure, TenantId};

const MAX_SALT_BYTES: usize = 1024;

/// The callers who may see each other's requests: a tenant, or one of its isolated keys.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyScope {
    pub tenant: TenantId,
    pub isolated_key: Option<[u8; 32]>,
}

impl Caller {
    pub fn key_scope(&self) -> KeyScope {
        KeyScope { tenant: self.tenant.id, isolated_key: self.isolated_key }
    }
}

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
