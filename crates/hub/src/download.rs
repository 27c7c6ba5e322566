//! A file on the server, and a range of it that arrives whole or not at all, however often it breaks off.

use std::io::{Read, Take};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorferry_store::{Error, ErrorKind, Result};
use ureq::BodyReader;
use ureq::http::{Method, StatusCode, Uri};

use crate::client::{Client, Response, header};
use crate::fault::Fault;
use crate::{lock, url};

pub(crate) struct HostedFile {
    pub(crate) client: Arc<Client>,
    pub(crate) size: u64,
    /// The content's hash, as the Hub and its cache know it.
    pub(crate) etag: Option<String>,
    pub(crate) ignores_ranges: AtomicBool,
    commit: String,
    url: Uri,
    /// Kept between requests, which spares each a redirect and a share of the Hub's rate limit.
    location: Mutex<Location>,
}

/// Where the bytes are served: for a large file, a signed URL on another host.
struct Location {
    url: Uri,
    /// That server's own tag for the content, once it has given one.
    etag: Option<String>,
}

impl HostedFile {
    pub(crate) fn find(client: &Arc<Client>, repo: &str, commit: &str, path: &str) -> Result<Self> {
        let path = path.split('/').map(url::escape).collect::<Vec<_>>().join("/");
        let url = client.url(&format!("{repo}/resolve/{commit}/{path}"))?;
        let (size, etag, location) = client.retrying(|| describe(client, &url, commit))?;
        Ok(Self {
            client: client.clone(),
            size,
            etag,
            ignores_ranges: AtomicBool::new(false),
            commit: commit.to_owned(),
            url,
            location: Mutex::new(location),
        })
    }

    /// Asks for `range`, and says which bytes the answer holds.
    fn get(&self, range: &Range<u64>) -> Result<(Range<u64>, Response), Fault> {
        let request = || {
            let url = lock(&self.location).url.clone();
            self.client
                .request(&Method::GET, &url, Some(range))
                .map(|(response, _)| (response, url))
        };
        let (response, url) = match request() {
            Err(Fault::Refused(_)) => self.renew_location().and_then(|()| request())?,
            result => result?,
        };
        if header(&response, "content-encoding").is_some_and(|encoding| encoding != "identity") {
            return Err(misbehaves("compresses the file, though asked not to").into());
        }
        let (held, size) = if response.status() == StatusCode::PARTIAL_CONTENT {
            header(&response, "content-range")
                .and_then(parse_content_range)
                .ok_or_else(wrong_range)?
        } else {
            (0..self.size, number(&response, "content-length"))
        };
        let mut location = lock(&self.location);
        let retagged = etag(&response, "etag")
            .filter(|_| location.url == url)
            .is_some_and(|etag| *location.etag.get_or_insert_with(|| etag.clone()) != etag);
        if retagged || size.is_some_and(|size| size != self.size) {
            return Err(changed().into());
        }
        Ok((held, response))
    }

    /// A signature lasts about an hour, and a conversion may take longer.
    fn renew_location(&self) -> Result<(), Fault> {
        let (size, etag, location) = describe(&self.client, &self.url, &self.commit)?;
        if (size, &etag) != (self.size, &self.etag) {
            return Err(changed().into());
        }
        *lock(&self.location) = location;
        Ok(())
    }
}

fn describe(
    client: &Client,
    url: &Uri,
    commit: &str,
) -> Result<(u64, Option<String>, Location), Fault> {
    let (response, url) = client.request(&Method::HEAD, url, None)?;
    if header(&response, "x-repo-commit").is_some_and(|served| !served.eq_ignore_ascii_case(commit))
    {
        return Err(changed().into());
    }
    let size = number(&response, "x-linked-size").or_else(|| number(&response, "content-length"));
    let size = size
        .filter(|&size| size < 1 << 62)
        .ok_or_else(|| misbehaves("does not give the file's size"))?;
    let own_etag = etag(&response, "etag").filter(|_| response.status().is_success());
    let etag = etag(&response, "x-linked-etag").or_else(|| own_etag.clone());
    Ok((size, etag, Location { url, etag: own_etag }))
}

/// The bytes of a range, in order.
pub(crate) struct Download {
    file: Arc<HostedFile>,
    wanted: Range<u64>,
    /// Whether to read up to the range if the server sends the file from its start.
    skips: bool,
    body: Option<Take<BodyReader<'static>>>,
}

impl Download {
    /// If the server turns out to ignore ranges, reading sets [`HostedFile::ignores_ranges`] and fails.
    pub(crate) fn of_range(file: Arc<HostedFile>, wanted: Range<u64>) -> Self {
        Self { file, wanted, skips: false, body: None }
    }

    pub(crate) fn of_all(file: Arc<HostedFile>) -> Self {
        Self { wanted: 0..file.size, file, skips: true, body: None }
    }

    /// Fills `buffer`, which is no longer than what is left. After an error, it must not be called again.
    pub(crate) fn fill(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        let client = self.file.client.clone();
        while !buffer.is_empty() {
            // Each byte that arrives starts the count of failures anew.
            let len = client.retrying(|| self.read(buffer))?;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Fault> {
        let mut body = match self.body.take() {
            Some(body) => body,
            None => self.connect(buffer)?,
        };
        let len = self.file.client.receive(&mut body, buffer)?;
        self.wanted.start += len as u64;
        if body.limit() > 0 {
            self.body = Some(body);
        } else if !matches!(body.into_inner().read(&mut [0]), Ok(0) | Err(_)) {
            // Reading to the end is also what frees the connection for the next request.
            return Err(misbehaves("sends more bytes than it states").into());
        }
        Ok(len)
    }

    fn connect(&self, scratch: &mut [u8]) -> Result<Take<BodyReader<'static>>, Fault> {
        let (held, response) = self.file.get(&self.wanted)?;
        let is_all = held == (0..self.file.size);
        if is_all && held != self.wanted && !self.skips {
            self.file.ignores_ranges.store(true, Relaxed);
            return Err(misbehaves("ignores ranges").into());
        }
        if !is_all && (held.start != self.wanted.start || held.end > self.wanted.end) {
            return Err(wrong_range().into());
        }
        let mut body = response.into_body().into_reader();
        let mut before = (&mut body).take(self.wanted.start - held.start);
        while before.limit() > 0 {
            self.file.client.receive(&mut before, scratch)?;
        }
        Ok(body.take(held.end - self.wanted.start))
    }
}

/// `bytes 0-99/500` holds `0..100` of 500; the size may be `*`.
fn parse_content_range(text: &str) -> Option<(Range<u64>, Option<u64>)> {
    let (range, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    let (first, last) = range.split_once('-')?;
    let range = first.parse().ok()?..last.parse::<u64>().ok()?.checked_add(1)?;
    (!range.is_empty()).then_some((range, size.parse().ok()))
}

fn number(response: &Response, name: &str) -> Option<u64> {
    header(response, name)?.parse().ok()
}

fn etag(response: &Response, name: &str) -> Option<String> {
    Some(header(response, name)?.trim_start_matches("W/").trim_matches('"').to_owned())
}

fn changed() -> Error {
    Error::new(ErrorKind::Io, "the file changed on the server while it was being read")
        .with_help("try again; a mirror may serve only a model's latest commit")
}

fn wrong_range() -> Error {
    misbehaves("answers with other bytes than were asked for")
}

fn misbehaves(how: &str) -> Error {
    Error::new(ErrorKind::Io, format!("the server {how}"))
        .with_help("download the model, and read it from disk")
}
