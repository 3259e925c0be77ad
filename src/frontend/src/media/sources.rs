//! Fetches media files. Hosts and folders are refused unless the operator names them.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use data_url::DataUrl;
use reqwest::redirect::Policy;
use reqwest::{Client, Url};
use tokio::time::{Instant, timeout_at};

use super::MediaOptions;
use super::video::MAX_FRAMES;
use crate::request::{Failure, MediaSource};

/// These two limits apply to all the URLs of one request together.
const MAX_BYTES: ByteSize = ByteSize::mib(256);
const TIMEOUT: Duration = Duration::from_secs(60);

const MAX_REDIRECTS: usize = 5;

pub struct Sources {
    hosts: Hosts,
    /// The HTTP client exists only if some host is allowed.
    client: Option<Client>,
    folder: Option<PathBuf>,
}

/// The allowed hosts, each with the port that it is limited to, if any.
#[derive(Clone)]
struct Hosts(Arc<[(String, Option<u16>)]>);

/// Charges a request for more bytes before they are kept, or refuses it.
pub type Charge<'a> = &'a (dyn Fn(usize) -> Result<(), Failure> + Sync);

/// The state of one request's downloads.
pub struct Fetch<'a> {
    sources: &'a Sources,
    charge: Charge<'a>,
    deadline: Instant,
    bytes_left: u64,
}

impl Sources {
    pub fn new(options: &MediaOptions) -> Result<Self> {
        let hosts =
            Hosts(options.media_host.iter().map(|it| Hosts::parse(it)).collect::<Result<_>>()?);
        let client = (!hosts.0.is_empty()).then(|| hosts.clone().client()).transpose()?;
        let folder = options.media_path.as_ref().map(|path| {
            path.canonicalize()
                .with_context(|| format!("cannot open --media-path {}", path.display()))
        });
        Ok(Self { hosts, client, folder: folder.transpose()? })
    }

    pub fn begin<'a>(&'a self, charge: Charge<'a>) -> Fetch<'a> {
        Fetch {
            sources: self,
            charge,
            deadline: Instant::now() + TIMEOUT,
            bytes_left: MAX_BYTES.as_u64(),
        }
    }
}

impl Hosts {
    fn parse(entry: &str) -> Result<(String, Option<u16>)> {
        // Parsing drops a scheme's default port, so parse with both schemes: one of them keeps it.
        let [plain, secure] = ["http", "https"]
            .map(|scheme| Url::parse(&format!("{scheme}://{}", entry.trim())).ok());
        let url = plain
            .filter(|url| url.path() == "/" && url.username().is_empty() && !entry.contains('*'));
        let url =
            url.with_context(|| format!("--media-host takes HOST or HOST:PORT, not {entry:?}"))?;
        Ok((
            url.host_str().unwrap_or_default().into(),
            url.port().or(secure.and_then(|url| url.port())),
        ))
    }

    fn allow(&self, url: &Url) -> bool {
        self.0.iter().any(|(host, port)| {
            url.host_str() == Some(host)
                && port.is_none_or(|port| url.port_or_known_default() == Some(port))
        })
    }

    fn client(self) -> Result<Client> {
        let redirects = Policy::custom(move |attempt| {
            if attempt.previous().len() > MAX_REDIRECTS {
                attempt.error(format!("it redirects more than {MAX_REDIRECTS} times"))
            } else if self.allow(attempt.url()) {
                attempt.follow()
            } else {
                attempt.error("it redirects to a host that is not allowed (--media-host)")
            }
        });
        let agent = concat!("slabserve/", env!("CARGO_PKG_VERSION"));
        Ok(Client::builder().redirect(redirects).referer(false).user_agent(agent).build()?)
    }
}

impl Fetch<'_> {
    /// A data URL is left for [`content`], because decoding it takes a while.
    pub async fn resolve(&mut self, source: &mut MediaSource) -> Result<()> {
        let MediaSource::Url(text) = source else { return Ok(()) };
        let scheme = text.trim_start().split_once(':').map_or("", |(scheme, _)| scheme);
        let is = |name: &str| scheme.eq_ignore_ascii_case(name);
        let bytes = if is("data") {
            return Ok(());
        } else if is("http") || is("https") {
            let download = timeout_at(self.deadline, self.download(text)).await;
            download.map_err(|_| anyhow!("the request's URLs took over {TIMEOUT:?}"))??
        } else if is("file") {
            self.read_file(text.trim()).await?
        } else {
            bail!("the URL must start with data:, http:, https: or file:")
        };
        *source = MediaSource::Bytes(bytes.into());
        Ok(())
    }

    async fn download(&mut self, url: &str) -> Result<Vec<u8>> {
        let url = Url::parse(url).context("the URL is not valid")?;
        let client = self.sources.client.as_ref().filter(|_| self.sources.hosts.allow(&url));
        let client = client
            .context("this server may not fetch from that host (--media-host): send a data URL")?;
        let sent = client.get(url).send().await.and_then(reqwest::Response::error_for_status);
        let mut response = sent.map_err(reqwest::Error::without_url)?;
        self.check_size(response.content_length().unwrap_or(0))?;
        let mut bytes = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(reqwest::Error::without_url)? {
            self.take(chunk.len() as u64)?;
            bytes.extend(chunk);
        }
        Ok(bytes)
    }

    /// `file://name` is relative to the folder, as in llama-server.
    async fn read_file(&mut self, url: &str) -> Result<Vec<u8>> {
        let folder = self.sources.folder.as_ref();
        let folder =
            folder.context("this server may not read files (--media-path): send a data URL")?;
        let path = url["file:".len()..].strip_prefix("//").unwrap_or(&url["file:".len()..]);
        let path = percent_encoding::percent_decode_str(path).decode_utf8()?;
        // Missing and forbidden files get the same message, so that nobody learns what exists
        // outside the folder.
        let path = tokio::fs::canonicalize(folder.join(Path::new(&*path))).await.ok();
        let path = path.filter(|path| path.starts_with(folder) && path.is_file());
        let path = path.context("there is no such file in the folder of --media-path")?;
        self.take(tokio::fs::metadata(&path).await?.len())?;
        Ok(tokio::fs::read(path).await?)
    }

    fn take(&mut self, bytes: u64) -> Result<()> {
        self.bytes_left = self.check_size(bytes)?;
        Ok((self.charge)(bytes as usize)?)
    }

    /// Returns the byte budget that would remain after `bytes`.
    fn check_size(&self, bytes: u64) -> Result<u64> {
        self.bytes_left
            .checked_sub(bytes)
            .with_context(|| format!("the request's URLs hold over {MAX_BYTES}"))
    }
}

/// Returns the bytes of a resolved source. The type that a data URL claims is ignored.
pub fn content(source: &MediaSource) -> Result<Cow<'_, [u8]>> {
    let bytes: Cow<[u8]> = match source {
        MediaSource::Bytes(bytes) => Cow::Borrowed(bytes),
        MediaSource::Url(url) => {
            let url = DataUrl::process(url).context("the data URL is not valid")?;
            url.decode_to_vec().context("the data URL's base64 is not valid")?.0.into()
        }
    };
    ensure!(!bytes.is_empty(), "the file is empty");
    Ok(bytes)
}

/// Returns the images of a data URL in vLLM's form for a clip: `data:video/jpeg;base64,ONE,TWO`.
pub fn frames(source: &MediaSource) -> Result<Option<Vec<Vec<u8>>>> {
    let MediaSource::Url(url) = source else { return Ok(None) };
    let Some((header, list)) = url.split_once(',') else { return Ok(None) };
    let header = header.trim().to_ascii_lowercase();
    if !(header.ends_with(";base64")
        && (header.starts_with("data:video/jpeg") || list.contains(',')))
    {
        return Ok(None);
    }
    let frames = list.split_terminator(',');
    ensure!(frames.clone().count() <= MAX_FRAMES, "too many frames: the limit is {MAX_FRAMES}");
    let decode = |(number, frame): (usize, &str)| {
        let decoded = data_url::forgiving_base64::decode_to_vec(frame.as_bytes());
        decoded.with_context(|| format!("the base64 of frame {number} is not valid"))
    };
    (1..).zip(frames).map(decode).collect::<Result<_>>().map(Some)
}
