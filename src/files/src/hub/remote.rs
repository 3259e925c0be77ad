//! Requests to the hub about one repository, and what its refusals mean for the user.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::Stream;
use hf_hub::repository::RepoTypeModel;
use hf_hub::{HFClient, HFError, HFRepository, HFResult};
use reqwest::header::{HeaderMap, LINK};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde::Deserialize;

use super::listing::{ListedFile, Listing, is_commit};
use super::progress::Progress;
use super::rate_limit::{Backoff, requested_wait};
use super::settings::HubSettings;
use super::source::RepoId;

pub struct Remote<'a> {
    id: &'a RepoId,
    settings: &'a HubSettings,
    progress: &'a Progress,
    repository: HFRepository<RepoTypeModel>,
    http: reqwest::Client,
}

impl<'a> Remote<'a> {
    pub fn new(id: &'a RepoId, settings: &'a HubSettings, progress: &'a Progress) -> Result<Self> {
        let http = reqwest::Client::builder()
            .user_agent(concat!("slabserve/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(settings.read_timeout)
            .read_timeout(settings.read_timeout)
            .build()?;
        let mut client = HFClient::builder()
            .client(http.clone())
            .endpoint(&settings.endpoint)
            .retry_max_attempts(2)
            .retry_base_delay(settings.retry_delay / 4);
        if let Some(token) = &settings.token {
            client = client.token(token);
        }
        let client = client.build().context("cannot use the hub: check HF_ENDPOINT")?;
        Ok(Self { id, settings, progress, repository: client.model(&id.owner, &id.name), http })
    }

    /// Files are fetched by commit, so that a push during a download cannot mix two versions.
    pub async fn commit_of(&self, revision: &str) -> Result<String> {
        let ask = || async {
            let request = self.repository.info().revision(revision).send();
            tokio::time::timeout(self.settings.read_timeout, request).await.ok().transpose()
        };
        let info = self.within_rate_limit(ask).await?.map_err(|error| self.explain(error))?;
        let info = info.with_context(|| format!("{} does not answer", self.settings.endpoint))?;
        info.sha.filter(|sha| is_commit(sha)).context("the hub's reply names no commit")
    }

    /// Lists the files with a request of its own, because hf-hub's listing drops the SHA-256 of
    /// large files.
    pub async fn list(&self, commit: &str) -> Result<Listing> {
        let endpoint = &self.settings.endpoint;
        let mut url = Url::parse(&format!("{endpoint}/api/models/{}/tree/{commit}", self.id))?;
        let mut files = BTreeMap::new();
        let mut query = Some("recursive=true".to_owned());
        while let Some(page) = query {
            url.set_query(Some(&page));
            let mut backoff = Backoff::default();
            let reply = loop {
                let reply = self.request(Method::GET, url.clone()).send().await?;
                if reply.status() != StatusCode::TOO_MANY_REQUESTS {
                    break reply;
                }
                backoff.wait(requested_wait(reply.headers()), self.settings, self.progress).await?;
            };
            ensure!(!is_denial(reply.status()), self.access_advice());
            query = next_page_query(reply.headers()).filter(|next| *next != page);
            let entries: Vec<TreeEntry> = reply.error_for_status()?.json().await?;
            files.extend(entries.into_iter().filter_map(TreeEntry::into_file));
        }
        // Anyone may list a gated repository, but its hashes come as asterisks.
        let is_masked = files.values().any(|file| file.blob_name().starts_with('*'));
        ensure!(!is_masked, self.access_advice());
        Listing::new(files)
    }

    /// Returns the length that the hub announces, and the bytes. The outer error is a lasting rate
    /// limit.
    pub async fn read(
        &self,
        commit: &str,
        name: &str,
        range: Option<Range<u64>>,
    ) -> Result<HFResult<(Option<u64>, impl Stream<Item = HFResult<impl AsRef<[u8]>>> + Unpin)>>
    {
        let request = || self.repository.download_file_stream().filename(name).revision(commit);
        self.within_rate_limit(move || request().maybe_range(range.clone()).send()).await
    }

    /// Repeats a call to hf-hub for as long as the hub answers 429 and [`Backoff`] allows.
    async fn within_rate_limit<T, Call: Future<Output = HFResult<T>>>(
        &self,
        call: impl Fn() -> Call,
    ) -> Result<HFResult<T>> {
        let mut backoff = Backoff::default();
        loop {
            let (retry_after, url) = match call().await {
                Err(HFError::RateLimited { retry_after, context }) => (retry_after, context.url),
                outcome => return Ok(outcome),
            };
            let requested = match retry_after {
                Some(wait) => Some(wait),
                None => self.ask_for_wait(&url).await,
            };
            backoff.wait(requested, self.settings, self.progress).await?;
        }
    }

    /// hf-hub drops the `RateLimit` header, so the refused URL is asked once more to read it.
    async fn ask_for_wait(&self, url: &str) -> Option<Duration> {
        let (url, endpoint) = (Url::parse(url).ok()?, Url::parse(&self.settings.endpoint).ok()?);
        // The token must not follow a redirect to another host.
        if url.origin() != endpoint.origin() {
            return None;
        }
        let reply = self.request(Method::HEAD, url).send().await.ok()?;
        requested_wait(reply.headers()).filter(|_| reply.status() == StatusCode::TOO_MANY_REQUESTS)
    }

    fn request(&self, method: Method, url: Url) -> RequestBuilder {
        let request = self.http.request(method, url);
        match &self.settings.token {
            Some(token) => request.bearer_auth(token),
            None => request,
        }
    }

    pub fn explain(&self, error: HFError) -> anyhow::Error {
        let Self { id, settings, .. } = self;
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => {
                anyhow!(self.access_advice())
            }
            HFError::RevisionNotFound { revision, .. } => anyhow!(
                "{} has no model {id} at revision {revision}. Check the spelling and \
                 --revision; a private model needs HF_TOKEN",
                settings.endpoint
            ),
            HFError::Request { source, .. } if source.is_connect() => {
                anyhow::Error::new(source).context(format!("cannot reach {}", settings.endpoint))
            }
            // hf-hub's message would repeat that of the error's source.
            HFError::Request { source, .. } => source.into(),
            other => other.into(),
        }
    }

    /// The hub gives strangers the same answer for a gated, a private and an unknown repository.
    fn access_advice(&self) -> String {
        let Self { id, settings, .. } = self;
        let remedy = match settings.token {
            Some(_) => "check that your token (HF_TOKEN, or the saved one) is valid and covers it",
            None => "set HF_TOKEN to an access token",
        };
        format!(
            "{id} is gated, private or misspelt. If it is gated, accept its terms at {}/{id}. \
             Then {remedy}",
            settings.endpoint
        )
    }
}

fn is_denial(status: StatusCode) -> bool {
    matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
}

/// Only the query of the `next` link is used, so the token goes to no host but the endpoint.
fn next_page_query(headers: &HeaderMap) -> Option<String> {
    let links = headers.get(LINK)?.to_str().ok()?;
    let next = links.split(',').find(|link| link.contains("rel=\"next\""))?;
    Some(next.split_once('?')?.1.split_once('>')?.0.to_owned())
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase", rename_all_fields = "camelCase")]
enum TreeEntry {
    File {
        path: String,
        size: u64,
        oid: String,
        lfs: Option<LargeFile>,
        xet_hash: Option<String>,
    },
    #[serde(other)]
    Directory,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl TreeEntry {
    fn into_file(self) -> Option<(String, ListedFile)> {
        let Self::File { path, size, oid, lfs, xet_hash } = self else { return None };
        let (lfs_sha256, lfs_size) = lfs.map(|lfs| (lfs.oid, size)).unzip();
        Some((path, ListedFile { size, blob_id: oid, lfs_sha256, lfs_size, xet_hash }))
    }
}
