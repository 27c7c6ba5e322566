//! Single attempts: which way they go, who gets the token, and where redirects lead.

use std::collections::HashMap;
use std::io::{self, Read};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use tensorferry_store::{Error, Limit, Limits, Result, text};
use ureq::http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{Certificate, TlsConfig};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Proxy};

use super::resolver::CachingResolver;
use super::url::{self, Origin};
use super::{Fault, Response, Retrier, header, proxy};
use crate::fetch::CONNECTIONS;
use crate::lock;
use crate::settings::Settings;

const REDIRECTS: usize = 10;

pub(crate) struct Client {
    pub(crate) settings: Arc<Settings>,
    pub(crate) retrier: Retrier,
    /// A pool of connections for each proxy, and one for going direct.
    agents: Mutex<HashMap<Option<Proxy>, Agent>>,
    transferred: AtomicU64,
}

/// A document, or one page of it.
pub(crate) struct Page {
    pub(crate) text: String,
    pub(crate) next: Option<Uri>,
}

impl Client {
    pub(crate) fn new(settings: Settings) -> Self {
        let settings = Arc::new(settings);
        Self {
            retrier: Retrier::new(settings.clone()),
            settings,
            agents: Mutex::default(),
            transferred: AtomicU64::new(0),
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

    /// Fetches a page of text, with retries.
    pub(crate) fn page(&self, url: &Uri) -> Result<Page, Fault> {
        let limits = Limits::default();
        self.retrier.retry(|| {
            let (response, url) = self.request(&Method::GET, url, None)?;
            let next = match header(&response, "link").and_then(url::next_link) {
                Some(link) => Some(url::follow(&url, link)?),
                None => None,
            };
            let body = response.into_body().into_reader();
            let mut bytes = Vec::new();
            let result = body.take(limits.get(Limit::HeaderBytes) + 1).read_to_end(&mut bytes);
            self.transferred.fetch_add(bytes.len() as u64, Relaxed);
            result.map_err(|error| Fault::BrokenOff(error.to_string()))?;
            limits.check(Limit::HeaderBytes, bytes.len() as u64)?;
            Ok(Page { text: text::decode(bytes)?, next })
        })
    }

    /// Reads at least one byte of a body.
    pub(super) fn receive(&self, body: &mut impl Read, buffer: &mut [u8]) -> Result<usize, Fault> {
        self.retrier.check_cancel()?;
        match body.read(buffer) {
            Ok(0) => Err(Fault::BrokenOff("the answer ends early".to_owned())),
            Ok(len) => {
                self.transferred.fetch_add(len as u64, Relaxed);
                Ok(len)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => self.receive(body, buffer),
            Err(error) => Err(Fault::BrokenOff(error.to_string())),
        }
    }

    /// One attempt, which follows redirects and gives the answer with the URL that has the content.
    ///
    /// For `HEAD`, a redirect that states the file's size or hash is the answer, since it names the
    /// file as the Hub knows it.
    pub(super) fn request(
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
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() => {
                    url = url::follow(&url, location)?;
                }
                _ => return Err(Fault::of_status(response, self.settings.token.is_some())),
            }
            let has = |name| response.headers().contains_key(name);
            if method == Method::HEAD && (has("x-linked-size") || has("x-linked-etag")) {
                return Ok((response, url));
            }
        }
        Err(Fault::Redirect("without end"))
    }

    fn send(
        &self,
        method: &Method,
        url: &Uri,
        range: Option<&Range<u64>>,
    ) -> Result<Response, Fault> {
        self.retrier.await_turn()?;
        let origin = Origin::of(url).ok_or(Fault::Redirect("to something that is no URL"))?;
        let mut request =
            Request::builder().method(method).uri(url).header("accept-encoding", "identity");
        if let Some(range) = range {
            request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
        }
        if let Some(token) = &self.settings.token
            && Origin::of(&self.url("")?).as_ref() == Some(&origin)
        {
            let mut value = HeaderValue::try_from(format!("Bearer {token}"))
                .map_err(|_| Error::invalid("the token has a character that no token has"))?;
            value.set_sensitive(true);
            request = request.header("authorization", value);
        }
        let request = request.body(()).map_err(|error| Error::invalid(error.to_string()))?;

        let variable = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
        let proxy = proxy::choose(&origin, variable)?;
        let route = match &proxy {
            Some(proxy) => format!("{} through the proxy {}", origin.host, proxy.host()),
            None => origin.host,
        };
        let agent = lock(&self.agents)
            .entry(proxy)
            .or_insert_with_key(|proxy| new_agent(&self.settings, proxy.clone()))
            .clone();
        agent.run(request).map_err(|cause| Fault::Connection { route, cause })
    }
}

fn new_agent(settings: &Settings, proxy: Option<Proxy>) -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds in seconds")]
    let provider = rustls::crypto::ring::default_provider();
    let tls = TlsConfig::builder()
        .root_certs(roots.iter().map(|root| Certificate::from_der(root).to_owned()).into())
        .unversioned_rustls_crypto_provider(Arc::new(provider));
    let timeout = Some(settings.timeout);
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .proxy(proxy)
        .user_agent(concat!("tensorferry/", env!("CARGO_PKG_VERSION")))
        .http_status_as_error(false)
        .max_redirects(0)
        // The Hub describes the files, and another host serves them.
        .max_idle_connections(2 * CONNECTIONS)
        .max_idle_connections_per_host(CONNECTIONS)
        .timeout_resolve(timeout)
        .timeout_connect(timeout)
        .timeout_per_read(timeout)
        .timeout_per_write(timeout);
    Agent::with_parts(config.build(), DefaultConnector::new(), CachingResolver::default())
}
