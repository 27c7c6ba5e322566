//! What went wrong with a request, in plain words, and whether to try it again.

use std::io;
use std::time::Duration;

use tensorferry_store::{Error, ErrorKind};

use crate::client::{Response, header};

/// The Hub counts requests in windows of five minutes, so it never asks for longer.
const LONGEST_PAUSE: Duration = Duration::from_secs(330);

pub(crate) enum Fault {
    /// It may pass.
    Passing(Error),
    /// The server has said when to come back.
    Busy(Error, Duration),
    /// A status of 4xx, which is also what a signed URL gives once it has expired.
    Refused(Error),
    Final(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Final(error)
    }
}

impl Fault {
    pub(crate) fn of_connection(error: ureq::Error, host: &str) -> Self {
        use ureq::Error::{Io, Rustls, Tls};
        let failed = Error::new(ErrorKind::Io, format!("the connection to {host} failed: {error}"));
        let is_tls =
            |error: &io::Error| error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>());
        if matches!(error, Rustls(_) | Tls(_)) || matches!(&error, Io(error) if is_tls(error)) {
            return Self::Final(
                failed.with_help("to trust a private authority, name its file in `SSL_CERT_FILE`"),
            );
        }
        Self::Passing(failed.with_help(
            "check the network and `HTTPS_PROXY`, or set `HF_HUB_OFFLINE=1` to use what is in the cache",
        ))
    }

    pub(crate) fn of_body(cause: impl std::fmt::Display) -> Self {
        let error = Error::new(ErrorKind::Io, format!("the download keeps breaking off: {cause}"));
        Self::Passing(error.with_help("check the network, and try again"))
    }

    pub(crate) fn of_status(response: &Response, has_token: bool) -> Self {
        let status = response.status();
        let answered = Error::new(ErrorKind::Io, format!("the server answered {status}"));
        let error = match status.as_u16() {
            429 if has_token => answered.with_help("wait a few minutes, and try again"),
            429 => answered.with_help("wait a few minutes, or set `HF_TOKEN` for a higher limit"),
            408 | 500.. => answered.with_help("try again later"),
            _ => return Self::Refused(refusal(response, has_token).unwrap_or(answered)),
        };
        match requested_pause(response) {
            Some(pause) if pause > LONGEST_PAUSE => Self::Final(
                error.with_help(format!("it asks for a pause of {} seconds", pause.as_secs())),
            ),
            Some(pause) => Self::Busy(error, pause),
            None => Self::Passing(error),
        }
    }
}

/// From `Retry-After: 30`, or from the Hub's `RateLimit: "api";r=0;t=30`.
fn requested_pause(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == 429)?;
        limit.split(';').find_map(|part| part.trim().strip_prefix("t="))
    };
    header(response, "retry-after")
        .or_else(until_reset)?
        .trim()
        .parse()
        .ok()
        .map(Duration::from_secs)
}

fn refusal(response: &Response, has_token: bool) -> Option<Error> {
    let log_in = if has_token {
        "check that your token is valid and may read it"
    } else {
        "set `HF_TOKEN` or run `hf auth login`"
    };
    let code = header(response, "x-error-code").unwrap_or_default();
    Some(match (code, response.status().as_u16()) {
        ("GatedRepo", _) => {
            Error::new(ErrorKind::Io, "the model is gated, and you have not been given access")
                .with_help(format!("accept its terms on its page on the Hub, then {log_in}"))
        }
        ("RevisionNotFound", _) => Error::not_found("the model has no such revision")
            .with_help("name a branch, a tag or a commit"),
        ("EntryNotFound", _) => Error::not_found("the model has no such file"),
        // The Hub does not tell strangers whether a private model exists.
        ("RepoNotFound", _) | (_, 401 | 404) => {
            Error::not_found("it was not found on the Hub, or is private")
                .with_help(format!("check the spelling; for a private model, {log_in}"))
        }
        (_, 403) => Error::new(ErrorKind::Io, "the server denies access to it (403 Forbidden)")
            .with_help(format!("for a gated or private model, {log_in}")),
        _ => return None,
    })
}
