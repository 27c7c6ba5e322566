//! The little of URLs that following redirects by hand takes.

use std::net::IpAddr;

use tensorferry_store::{Error, ErrorKind, Result};
use ureq::http::Uri;

/// Percent-encodes one segment of a path.
pub(crate) fn escape(segment: &str) -> String {
    let escape = |byte: u8| {
        let plain = byte.is_ascii_alphanumeric() || b"-_.~".contains(&byte);
        if plain { char::from(byte).to_string() } else { format!("%{byte:02X}") }
    };
    segment.bytes().map(escape).collect()
}

/// An absolute `http` or `https` URL.
pub(crate) fn parse(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|url| origin(url).is_some())
}

/// Whether it is `https`, the host and the port.
pub(crate) fn origin(url: &Uri) -> Option<(bool, String, u16)> {
    let (secure, port) = match url.scheme_str()? {
        "https" => (true, 443),
        "http" => (false, 80),
        _ => return None,
    };
    Some((secure, url.host()?.to_ascii_lowercase(), url.port_u16().unwrap_or(port)))
}

pub(crate) fn is_loopback(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

/// Where a `Location` header leads from `base`. Errors leave it out, since its signature is a secret.
pub(crate) fn follow(base: &Uri, location: &str) -> Result<Uri> {
    let scheme = base.scheme_str().unwrap_or_default();
    let authority = base.authority().map_or("", |authority| authority.as_str());
    let has_scheme = location.split(['/', '?']).next().is_some_and(|first| first.ends_with(':'));
    let absolute = match location.as_bytes() {
        _ if has_scheme => location.to_owned(),
        [b'/', b'/', ..] => format!("{scheme}:{location}"),
        [b'/', ..] => format!("{scheme}://{authority}{location}"),
        _ => {
            format!(
                "{scheme}://{authority}{}/{location}",
                base.path().rsplit_once('/').unwrap_or_default().0
            )
        }
    };
    match parse(&absolute) {
        Some(url) if scheme == "http" || url.scheme() == base.scheme() => Ok(url),
        Some(_) => Err(Error::new(ErrorKind::Io, "the server redirects from https to plain http")),
        None => Err(Error::new(ErrorKind::Io, "the server redirects to something that is no URL")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn redirects_may_be_relative_but_never_less_secure() {
        let base = parse("https://a.test/x/y?q").unwrap();
        let cases = [
            ("/z?to=https://b.test", "https://a.test/z?to=https://b.test"),
            ("z", "https://a.test/x/z"),
            ("//b.test/z", "https://b.test/z"),
            ("https://b.test:8/z", "https://b.test:8/z"),
        ];
        for (location, expected) in cases {
            assert_eq!(follow(&base, location).unwrap().to_string(), expected);
        }
        assert!(
            follow(&base, "http://a.test/z").is_err() && follow(&base, "ftp://a.test/z").is_err()
        );
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let of = |text| origin(&parse(text).unwrap());
        assert_eq!(of("https://A.test:443/x"), of("https://a.test"));
        for other in
            ["http://a.test:443", "https://a.test:8", "https://cdn.a.test", "https://a.test@b.test"]
        {
            assert_ne!(of(other), of("https://a.test"));
        }
    }
}
