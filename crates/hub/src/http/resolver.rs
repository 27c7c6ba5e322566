//! Host names, looked up once a minute.
//!
//! ureq looks one up for each request, even on an open connection. A model takes hundreds of
//! requests, and each query that a name server drops stalls the download for five seconds.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use ureq::config::Config;
use ureq::http::Uri;
use ureq::unversioned::resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::NextTimeout;

use crate::lock;

const KEPT_FOR: Duration = Duration::from_secs(60);

/// When each scheme and authority was looked up, and what was found.
#[derive(Debug, Default)]
pub(crate) struct CachingResolver(Mutex<HashMap<String, (Instant, Vec<SocketAddr>)>>);

impl Resolver for CachingResolver {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        let key = format!("{:?} {:?}", uri.scheme(), uri.authority());
        if let Some((_, known)) =
            lock(&self.0).get(&key).filter(|(when, _)| when.elapsed() < KEPT_FOR)
        {
            let mut addresses = self.empty();
            known.iter().for_each(|&address| addresses.push(address));
            return Ok(addresses);
        }
        let addresses = DefaultResolver::default().resolve(uri, config, timeout)?;
        lock(&self.0).insert(key, (Instant::now(), addresses.to_vec()));
        Ok(addresses)
    }
}
