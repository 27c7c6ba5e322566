//! A file on the server, and a range of it that arrives whole or not at all, however often it
//! breaks off.

use std::io::{Read, Take};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorferry_store::{Error, ErrorKind, Result};
use ureq::BodyReader;
use ureq::http::{Method, StatusCode, Uri};

use super::{Client, Fault, Response, header, url};
use crate::lock;

const WRONG_RANGE: &str = "answers with other bytes than were asked for";
/// The most that is downloaded only to learn its size: more than any tokenizer.
const LONGEST_COUNTED: u64 = 256 << 20;

pub(crate) struct HostedFile {
    pub(crate) client: Arc<Client>,
    /// What errors call it.
    pub(crate) name: String,
    pub(crate) size: u64,
    /// The content's hash, as the Hub and its cache know it.
    pub(crate) etag: Option<String>,
    pub(crate) ignores_ranges: AtomicBool,
    /// Set when no reader is left, so that its downloads stop trying.
    pub(crate) is_closed: AtomicBool,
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

struct Description {
    size: u64,
    etag: Option<String>,
    location: Location,
}

impl HostedFile {
    /// Asks the Hub about `path` in `repo`, which is `org/name`.
    pub(crate) fn find(
        client: &Arc<Client>,
        name: String,
        repo: &str,
        commit: &str,
        path: &str,
    ) -> Result<Self> {
        let path = path.split('/').map(url::escape).collect::<Vec<_>>().join("/");
        let url = client.url(&format!("{repo}/resolve/{commit}/{path}"))?;
        let (own, commit) = (client.clone(), commit.to_owned());
        client.retrier.cancellable(move || {
            let found = own.retrier.retry(|| describe(&own, &url, &commit))?;
            Ok(Self {
                client: own,
                name,
                size: found.size,
                etag: found.etag,
                ignores_ranges: AtomicBool::new(false),
                is_closed: AtomicBool::new(false),
                commit,
                url,
                location: Mutex::new(found.location),
            })
        })
    }

    /// A file that is on no server, with a SHA-256.
    #[cfg(test)]
    pub(crate) fn imaginary(size: u64) -> Self {
        Self {
            client: Arc::new(Client::new(Default::default())),
            name: String::new(),
            size,
            etag: Some("0".repeat(64)),
            ignores_ranges: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            commit: String::new(),
            url: Uri::default(),
            location: Mutex::new(Location { url: Uri::default(), etag: None }),
        }
    }

    /// Asks for `range`, and says which bytes the answer holds.
    fn get(&self, range: &Range<u64>) -> Result<(Range<u64>, Response), Fault> {
        let mut url = lock(&self.location).url.clone();
        let (response, _) = match self.client.request(&Method::GET, &url, Some(range)) {
            Err(Fault::Refused(_)) => {
                url = self.renew_location(&url)?;
                self.client.request(&Method::GET, &url, Some(range))?
            }
            result => result?,
        };
        let (held, size) = content(&response)?;
        if size.is_some_and(|size| size != self.size) {
            return Err(Fault::Changed);
        }
        let mut location = lock(&self.location);
        if let Some(etag) = etag(&response, "etag")
            && location.url == url
            && *location.etag.get_or_insert_with(|| etag.clone()) != etag
        {
            return Err(Fault::Changed);
        }
        Ok((held.unwrap_or(0..self.size), response))
    }

    /// A signature lasts about an hour, and a conversion may take longer.
    fn renew_location(&self, expired: &Uri) -> Result<Uri, Fault> {
        let mut location = lock(&self.location);
        // Of the threads that find it expired together, only the first need ask.
        if location.url == *expired {
            let found = describe(&self.client, &self.url, &self.commit)?;
            if (found.size, &found.etag) != (self.size, &self.etag) {
                return Err(Fault::Changed);
            }
            *location = found.location;
        }
        Ok(location.url.clone())
    }
}

fn describe(client: &Client, url: &Uri, commit: &str) -> Result<Description, Fault> {
    let (response, url) = client.request(&Method::HEAD, url, None)?;
    if header(&response, "x-repo-commit").is_some_and(|it| !it.eq_ignore_ascii_case(commit)) {
        return Err(Fault::Changed);
    }
    let (mut size, mut own_etag) = (number(&response, "x-linked-size"), None);
    // A redirect's own length and tag are not the file's, and nor is a compressed length.
    if response.status().is_success() {
        own_etag = etag(&response, "etag");
        if size.is_none() && !is_compressed(&response) {
            size = number(&response, "content-length");
        }
    }
    // Some proxies say 0 for every answer that has no body.
    if size.is_none_or(|size| size == 0) {
        size = match measure(client, &url) {
            // There is no first byte to give of a file that is really empty.
            Err(Fault::Refused(_)) if size == Some(0) => size,
            measured => Some(measured?),
        };
    }
    let Some(size @ ..0x4000_0000_0000_0000) = size else {
        return Err(Fault::Misbehaves("gives a size that no file has"));
    };
    let etag = etag(&response, "x-linked-etag").or_else(|| own_etag.clone());
    Ok(Description { size, etag, location: Location { url, etag: own_etag } })
}

/// Finds a file's size by asking for its first byte.
fn measure(client: &Client, url: &Uri) -> Result<u64, Fault> {
    let (response, _) = client.request(&Method::GET, url, Some(&(0..1)))?;
    match content(&response)? {
        (_, Some(size)) => Ok(size),
        (Some(_), None) => Err(Fault::Misbehaves("does not give the file's size")),
        // The whole file is on its way, in chunks, and counting is the only way to know.
        (None, None) => {
            let mut body = response.into_body().into_reader().take(LONGEST_COUNTED);
            match std::io::copy(&mut body, &mut std::io::sink()) {
                Ok(LONGEST_COUNTED) => Err(Fault::Misbehaves("does not give the file's size")),
                Ok(size) => Ok(size),
                Err(error) => Err(Fault::BrokenOff(error.to_string())),
            }
        }
    }
}

/// The range that an answer holds, unless it is the whole file, and the file's size if it is said.
fn content(response: &Response) -> Result<(Option<Range<u64>>, Option<u64>), Fault> {
    if is_compressed(response) {
        return Err(Fault::Misbehaves("compresses the file, though asked not to"));
    }
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok((None, number(response, "content-length")));
    }
    match header(response, "content-range").and_then(parse_content_range) {
        Some((range, size)) => Ok((Some(range), size)),
        None => Err(Fault::Misbehaves(WRONG_RANGE)),
    }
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
    /// If the server ignores ranges, reading sets [`HostedFile::ignores_ranges`] and fails.
    pub(crate) fn of_range(file: Arc<HostedFile>, wanted: Range<u64>) -> Self {
        Self { file, wanted, skips: false, body: None }
    }

    /// From `start` to the end, whether or not the server ignores ranges.
    pub(crate) fn of_rest(file: Arc<HostedFile>, start: u64) -> Self {
        Self { wanted: start..file.size, file, skips: true, body: None }
    }

    /// Fills `buffer`, which is no longer than what is left. An error ends the download.
    pub(crate) fn fill(&mut self, mut buffer: &mut [u8]) -> Result<()> {
        let client = self.file.client.clone();
        while !buffer.is_empty() {
            // Each byte that arrives starts the count of failures anew.
            let len = client.retrier.retry(|| self.read(buffer))?;
            buffer = &mut buffer[len..];
        }
        Ok(())
    }

    fn read(&mut self, buffer: &mut [u8]) -> Result<usize, Fault> {
        if self.file.is_closed.load(Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "the file was closed").into());
        }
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
            return Err(Fault::Misbehaves("sends more bytes than it states"));
        }
        Ok(len)
    }

    fn connect(&self, scratch: &mut [u8]) -> Result<Take<BodyReader<'static>>, Fault> {
        let (held, response) = self.file.get(&self.wanted)?;
        let is_all = held == (0..self.file.size);
        if is_all && held != self.wanted && !self.skips {
            self.file.ignores_ranges.store(true, Relaxed);
            return Err(Fault::Misbehaves("ignores ranges"));
        }
        if !is_all && (held.start != self.wanted.start || held.end > self.wanted.end) {
            return Err(Fault::Misbehaves(WRONG_RANGE));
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

fn is_compressed(response: &Response) -> bool {
    header(response, "content-encoding").is_some_and(|encoding| encoding != "identity")
}
