//! A TOML file that an operator wrote. Errors name a line and never quote it, because it may hold a
//! key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use anyhow::{Context, Error, Result, anyhow};
use toml::de::{DeTable, DeValue};

/// The newest format of the config and tenants files. A file that names none has this one.
const VERSION: u32 = 1;

#[derive(Clone)]
pub struct TomlFile {
    pub path: PathBuf,
    pub text: String,
}

impl TomlFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.into(), text: read_text(path)? })
    }

    /// Parses the file, and takes out its `version`.
    pub fn parse(&self) -> Result<DeTable<'_>> {
        let document = DeTable::parse(&self.text);
        let mut document = document
            .map_err(|it| self.error(it.span().map_or(0, |it| it.start), it.message()))?
            .into_inner();
        let number = |value: &DeValue| match value {
            DeValue::Integer(it) => it.as_str().parse::<f64>().ok(),
            DeValue::Float(it) => it.as_str().parse().ok(),
            other => other.as_str()?.parse().ok(),
        };
        if let Some(version) = document.get("version")
            && let Some(number) = number(version.get_ref())
        {
            if number != f64::from(VERSION) {
                let problem = format!("this slabserve reads only version {VERSION} of the file");
                return Err(self.error(version.span().start, problem));
            }
            document.remove("version");
        }
        Ok(document)
    }

    /// The line that has the byte at `offset`.
    pub fn line(&self, offset: usize) -> usize {
        self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1
    }

    pub fn error(&self, offset: usize, problem: impl Display) -> Error {
        anyhow!("{}: line {}: {problem}", self.path.display(), self.line(offset))
    }
}

/// Windows PowerShell writes UTF-16, with a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}
