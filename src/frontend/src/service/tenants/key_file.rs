//! The file of `--api-key-file`. Its errors name a line and never quote it.

use anyhow::{Result, bail};

/// Refuses a line that no client would send as it stands, so that no key silently fails.
pub fn parse(text: &str) -> Result<Vec<&str>> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    let mut keys = Vec::new();
    for (number, line) in (1..).zip(lines) {
        let mut words = line.split_whitespace().take_while(|word| !word.starts_with('#'));
        let Some(key) = words.next().map(unquoted) else { continue };
        if words.next().is_some() || !is_plain(key) {
            bail!(
                "line {number}: write one key on each line, in visible ASCII, \
                 with no space, comma or NAME= before it"
            );
        }
        keys.push(key);
    }
    Ok(keys)
}

fn unquoted(word: &str) -> &str {
    let inside = |quote| word.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(word)
}

fn is_plain(key: &str) -> bool {
    // Base64 has `=` only at its end.
    let name = key.trim_end_matches('=').split_once('=').map(|(name, _)| name.to_lowercase());
    key.bytes().all(|byte| byte.is_ascii_graphic() && byte != b',')
        && !name.is_some_and(|name| name.contains("key") || name.contains("token"))
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;

    use super::super::{TenantOptions, Tenants};

    fn load(bytes: &[u8]) -> anyhow::Result<Tenants> {
        let file = tempfile::NamedTempFile::new()?;
        std::fs::write(&file, bytes)?;
        let options =
            TenantOptions { api_key_file: Some(file.path().into()), ..Default::default() };
        Tenants::load(&options, Default::default())
    }

    #[test]
    fn keys_are_found_however_the_file_was_written() {
        let (mut rng, keys) = (StdRng::seed_from_u64(0), ["sk-a", "b#1", "Y2tleQ=="]);
        for _ in 0..100 {
            let mut text = String::new();
            for key in keys {
                let line =
                    ["K", " K\t", "\"K\"", "'K' # Zoë's", "  #old\nK"].choose(&mut rng).unwrap();
                text += &(line.replace('K', key)
                    + ["\n", "\r\n", "\r", "\n\n"].choose(&mut rng).unwrap());
            }
            let marked = format!("\u{feff}{text}");
            let utf16 = |order: fn(u16) -> [u8; 2]| marked.encode_utf16().flat_map(order).collect();
            let files: [Vec<u8>; 4] = [
                text.into(),
                marked.clone().into(),
                utf16(u16::to_le_bytes),
                utf16(u16::to_be_bytes),
            ];
            let tenants = load(files.choose(&mut rng).unwrap()).unwrap();
            let passes = |key: &str| tenants.identify([key.as_bytes()]).is_some();
            assert!(keys.into_iter().all(passes) && !passes("#old"), "{marked:?}");
        }
    }

    #[test]
    fn a_line_that_is_not_one_key_is_named_and_not_quoted() {
        for line in ["secret,b", "ann: secret", "API_KEY=secret", "secret\u{200b}", "“secret”"]
        {
            let error = format!("{:#}", load(format!("a\r\n\r{line}").as_bytes()).err().unwrap());
            assert!(error.contains("line 3: ") && !error.contains("secret"), "{error}");
        }
    }
}
