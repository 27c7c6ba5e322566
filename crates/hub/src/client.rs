//! Requests: who gets the token, where redirects lead, and how long to wait between attempts.

use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tensorferry_store::{Error, ErrorKind, Limit, Limits, Result, text};
use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body};

use crate::fault::Fault;
use crate::resolver::CachingResolver;
use crate::settings::Settings;
use crate::{lock, url};

pub(crate) type Response = ureq::http::Response<Body>;

/// How often a waiting thread looks at the cancel flag.
pub(crate) const POLL: Duration = Duration::from_millis(50);
const RETRIES: u32 = 6;
/// Until something has answered, a failure more likely means no network than a bad moment.
const FIRST_CONTACT_RETRIES: u32 = 2;
const REDIRECTS: usize = 10;

pub(crate) struct Client {
    pub(crate) settings: Settings,
    agent: Agent,
    transferred: AtomicU64,
    has_answered: AtomicBool,
    /// A pause that the server asks of one thread holds for all.
    paused_until: Mutex<Instant>,
}

impl Client {
    pub(crate) fn new(settings: Settings) -> Self {
        let roots = rustls_native_certs::load_native_certs().certs;
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds in seconds everywhere"
        )]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
            .unversioned_rustls_crypto_provider(Arc::new(provider));
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("tensorferry/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .max_idle_connections_per_host(8)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout)
            .timeout_per_write(timeout);
        Self {
            settings,
            agent: Agent::with_parts(
                config.build(),
                DefaultConnector::new(),
                CachingResolver::default(),
            ),
            transferred: AtomicU64::new(0),
            has_answered: AtomicBool::new(false),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    pub(crate) fn transferred(&self) -> u64 {
        self.transferred.load(Relaxed)
    }

    /// The URL of `path`, which is escaped already, at the endpoint.
    pub(crate) fn url(&self, path: &str) -> Result<Uri> {
        let endpoint = self.settings.endpoint.trim_end_matches('/');
        url::parse(&format!("{endpoint}/{path}")).ok_or_else(|| {
            Error::invalid(format!("the endpoint `{endpoint}` is not an http or https URL"))
                .with_help("correct `HF_ENDPOINT`")
        })
    }

    /// Fetches a document from the endpoint.
    pub(crate) fn text(&self, path: &str) -> Result<String> {
        let (url, limits) = (self.url(path)?, Limits::default());
        self.retrying(|| {
            let body = self.request(&Method::GET, &url, None)?.0.into_body();
            let mut bytes = Vec::new();
            let result =
                body.into_reader().take(limits.get(Limit::HeaderBytes) + 1).read_to_end(&mut bytes);
            self.transferred.fetch_add(bytes.len() as u64, Relaxed);
            limits.check(Limit::HeaderBytes, result.map_err(Fault::of_body)? as u64)?;
            Ok(text::decode(bytes)?)
        })
    }

    /// Reads at least one byte of a body.
    pub(crate) fn receive(&self, body: &mut impl Read, buffer: &mut [u8]) -> Result<usize, Fault> {
        self.check_cancel()?;
        match body.read(buffer) {
            Ok(0) => Err(Fault::of_body("the answer ends early")),
            Ok(len) => {
                self.transferred.fetch_add(len as u64, Relaxed);
                Ok(len)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.receive(body, buffer),
            Err(error) => Err(Fault::of_body(error)),
        }
    }

    /// One attempt, which follows redirects and gives the answer with the URL that has the content.
    ///
    /// For `HEAD`, a redirect that states the file's size is the answer, since it names the file as the Hub
    /// knows it.
    pub(crate) fn request(
        &self,
        method: &Method,
        url: &Uri,
        range: Option<&Range<u64>>,
    ) -> Result<(Response, Uri), Fault> {
        let mut url = url.clone();
        for _ in 0..=REDIRECTS {
            let response = self.send(method, &url, range)?;
            if response.status().is_success() {
                return Ok((response, url));
            }
            let Some(location) =
                header(&response, "location").filter(|_| response.status().is_redirection())
            else {
                return Err(Fault::of_status(&response, self.settings.token.is_some()));
            };
            url = url::follow(&url, location)?;
            if method == Method::HEAD && header(&response, "x-linked-size").is_some() {
                return Ok((response, url));
            }
        }
        Err(Error::new(ErrorKind::Io, "the server redirects without end").into())
    }

    fn send(
        &self,
        method: &Method,
        url: &Uri,
        range: Option<&Range<u64>>,
    ) -> Result<Response, Fault> {
        let paused_until = *lock(&self.paused_until);
        self.sleep(paused_until.saturating_duration_since(Instant::now()))?;

        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = &self.settings.token
            && url::origin(url) == url::origin(&self.url("")?)
        {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::invalid("the token has a character that no token has"))?;
            value.set_sensitive(true);
            request = request.header("authorization", value);
        }
        let mut request = request.body(()).map_err(|error| Error::invalid(error.to_string()))?;
        if url::is_loopback(url) {
            request = self.agent.configure_request(request).proxy(None).build();
        }
        let response = self.agent.run(request);
        let response = response
            .map_err(|error| Fault::of_connection(error, url.host().unwrap_or_default()))?;
        self.has_answered.store(true, Relaxed);
        Ok(response)
    }

    /// Repeats `attempt`, ever more slowly, while its fault may pass.
    pub(crate) fn retrying<T>(&self, mut attempt: impl FnMut() -> Result<T, Fault>) -> Result<T> {
        let mut failures = 0;
        loop {
            let error = match attempt() {
                Ok(value) => return Ok(value),
                Err(Fault::Final(error) | Fault::Refused(error)) => return Err(error),
                Err(Fault::Passing(error)) => error,
                Err(Fault::Busy(error, pause)) => {
                    let mut until = lock(&self.paused_until);
                    *until = (Instant::now() + pause).max(*until);
                    error
                }
            };
            if failures
                >= if self.has_answered.load(Relaxed) { RETRIES } else { FIRST_CONTACT_RETRIES }
            {
                return Err(error);
            }
            self.sleep(self.settings.backoff.saturating_mul(1 << failures))?;
            failures += 1;
        }
    }

    fn sleep(&self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        loop {
            self.check_cancel()?;
            match duration.saturating_sub(start.elapsed()) {
                Duration::ZERO => return Ok(()),
                left => std::thread::sleep(left.min(POLL)),
            }
        }
    }

    pub(crate) fn check_cancel(&self) -> Result<()> {
        if self.settings.cancel.load(Relaxed) {
            return Err(Error::new(ErrorKind::Cancelled, "the download was cancelled"));
        }
        Ok(())
    }
}

pub(crate) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}
