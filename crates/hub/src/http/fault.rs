//! What went wrong with one attempt, in plain words, and whether another could go better.

use std::io::Read;
use std::time::Duration;

use serde::Deserialize;
use tensorferry_store::{Error, ErrorKind, json};
use ureq::http::StatusCode;

use super::{Response, header};

/// The most that is read of a refusal's body.
const LONGEST_EXCUSE: u64 = 2048;

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("the connection to {route} failed: {cause}")]
    Connection { route: String, cause: ureq::Error },
    #[error("the download keeps breaking off: {0}")]
    BrokenOff(String),
    /// The server is in trouble, or wants fewer requests.
    #[error("{error}")]
    Unavailable { error: Error, pause: Option<Duration> },
    /// The server says no, which is also what a signed URL gives once it has expired.
    #[error(transparent)]
    Refused(Error),
    #[error("the server redirects {0}")]
    Redirect(&'static str),
    #[error("the file changed on the server while it was being read")]
    Changed,
    #[error("the server {0}")]
    Misbehaves(&'static str),
    #[error(transparent)]
    Other(#[from] Error),
}

impl Fault {
    /// Whether the same request may succeed later.
    pub(super) fn may_pass(&self) -> bool {
        match self {
            Self::Connection { cause, .. } => !is_tls(cause),
            Self::BrokenOff(_) | Self::Unavailable { .. } => true,
            _ => false,
        }
    }

    /// The fault in an answer that is neither a success nor a redirect.
    pub(super) fn of_status(mut response: Response, has_token: bool) -> Self {
        let (status, excuse) = (response.status(), excuse(&mut response));
        let code = header(&response, "x-error-code").unwrap_or_default();
        let explained = |kind, cause: &str, help: &str| {
            let error = match &excuse {
                Some(excuse) => Error::new(kind, format!("{cause}; the server says: {excuse}")),
                None => Error::new(kind, cause),
            };
            error.with_help(help)
        };
        let refused = |kind, cause: &str, help: &str| Self::Refused(explained(kind, cause, help));
        let answered = format!("the server answered {status}");
        let unavailable = |help| Self::Unavailable {
            error: explained(ErrorKind::Io, &answered, help),
            pause: requested_pause(&response),
        };
        let log_in = if has_token {
            "check that your token is valid and may read it"
        } else {
            "set `HF_TOKEN` or run `hf auth login`"
        };
        let is_bad_token = excuse.as_deref() == Some("Invalid credentials in Authorization header");

        match (code, status.as_u16()) {
            ("GatedRepo", _) => refused(
                ErrorKind::Io,
                "the model is gated, and you have not been given access",
                &format!("accept its terms on its page on the Hub, then {log_in}"),
            ),
            ("RevisionNotFound", _) => refused(
                ErrorKind::NotFound,
                "the model has no such revision",
                "name a branch, a tag or a commit",
            ),
            ("EntryNotFound", _) => {
                refused(ErrorKind::NotFound, "the model has no such file", "check the spelling")
            }
            ("EgressLimitReached", _) => refused(
                ErrorKind::Io,
                "the account's limit on downloads is reached",
                "raise the limit, or try again when it is reset",
            ),
            (_, 401) if is_bad_token => refused(
                ErrorKind::Io,
                "the token is not valid",
                "correct or unset `HF_TOKEN`, or run `hf auth login`",
            ),
            // The Hub does not tell strangers whether a private model exists.
            ("RepoNotFound", _) | (_, 401 | 404) => refused(
                ErrorKind::NotFound,
                "it was not found on the Hub, or is private",
                &format!("check the spelling; for a private model, {log_in}"),
            ),
            (_, 403) => refused(
                ErrorKind::Io,
                "the server denies access to it (403 Forbidden)",
                &format!("for a gated or private model, {log_in}"),
            ),
            (_, 429) if has_token => unavailable("wait a few minutes, and try again"),
            (_, 429) => unavailable("wait a few minutes, or set `HF_TOKEN` for a higher limit"),
            (_, 408 | 500 | 502..) => unavailable("try again later"),
            _ => refused(ErrorKind::Io, &answered, "check the address and `HF_ENDPOINT`"),
        }
    }
}

/// Adds the way out.
impl From<Fault> for Error {
    fn from(fault: Fault) -> Self {
        let help = match fault {
            Fault::Unavailable { error, .. } | Fault::Refused(error) | Fault::Other(error) => {
                return error;
            }
            Fault::Connection { ref cause, .. } if is_tls(cause) => {
                "to trust a private authority, name its file in `SSL_CERT_FILE`"
            }
            Fault::Connection { .. } => {
                "check the network and `HTTPS_PROXY`, or set `HF_HUB_OFFLINE=1` to use what is in \
                 the cache"
            }
            Fault::BrokenOff(_) => "check the network, and try again",
            Fault::Redirect(_) => "check `HF_ENDPOINT`",
            Fault::Changed => "try again; a mirror may serve only a model's latest commit",
            Fault::Misbehaves(_) => "download the model, and read it from disk",
        };
        Self::new(ErrorKind::Io, fault.to_string()).with_help(help)
    }
}

fn is_tls(error: &ureq::Error) -> bool {
    match error {
        ureq::Error::Rustls(_) | ureq::Error::Tls(_) => true,
        ureq::Error::Io(error) => error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()),
        _ => false,
    }
}

/// The server's own words: its `X-Error-Message`, or the `error` of a JSON body.
fn excuse(response: &mut Response) -> Option<String> {
    #[derive(Deserialize)]
    struct Body {
        error: String,
    }

    if let Some(message) = response.headers().get("x-error-message") {
        return Some(String::from_utf8_lossy(message.as_bytes()).into_owned());
    }
    let mut body = String::new();
    response.body_mut().as_reader().take(LONGEST_EXCUSE).read_to_string(&mut body).ok()?;
    Some(json::parse::<Body>(&body).ok()?.error)
}

/// From the Hub's `RateLimit: "api";r=0;t=30` (no requests remain for 30 seconds), or else from
/// `Retry-After: 30`.
fn requested_pause(response: &Response) -> Option<Duration> {
    if response.status() == StatusCode::TOO_MANY_REQUESTS {
        let limits = header(response, "ratelimit").unwrap_or_default().replace(' ', "");
        for limit in limits.split(',') {
            let field = |name| limit.split(';').find_map(|part| part.strip_prefix(name));
            if let (Some("0"), Some(seconds)) = (field("r="), field("t="))
                && let Ok(seconds) = seconds.parse()
            {
                return Some(Duration::from_secs(seconds));
            }
        }
    }
    Some(Duration::from_secs(header(response, "retry-after")?.trim().parse().ok()?))
}
