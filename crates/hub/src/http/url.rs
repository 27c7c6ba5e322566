//! What following redirects and links takes of URLs.

use std::net::IpAddr;

use iri_string::types::{UriAbsoluteStr, UriReferenceStr};
use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode};
use ureq::http::Uri;

use super::Fault;

/// All but the unreserved characters of RFC 3986.
const IN_SEGMENT: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
/// What no URL may hold, but careless servers leave in a file's name.
const STRAY: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
/// Brackets are right only around an IPv6 address.
const STRAY_OR_BRACKET: &AsciiSet = &STRAY.add(b'[').add(b']');

/// Percent-encodes one segment of a path.
pub(crate) fn escape(segment: &str) -> String {
    utf8_percent_encode(segment, IN_SEGMENT).to_string()
}

/// An absolute `http` or `https` URL.
pub(crate) fn parse(text: &str) -> Option<Uri> {
    text.parse().ok().filter(|url| Origin::of(url).is_some())
}

/// The server that a URL leads to.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) is_secure: bool,
    /// In lower case, and without the brackets of an IPv6 address.
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Origin {
    pub(crate) fn of(url: &Uri) -> Option<Self> {
        let (is_secure, usual_port) = match url.scheme_str()? {
            "https" => (true, 443),
            "http" => (false, 80),
            _ => return None,
        };
        let host = url.host()?.trim_matches(['[', ']']).to_ascii_lowercase();
        Some(Self { is_secure, host, port: url.port_u16().unwrap_or(usual_port) })
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.host == "localhost" || self.host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
    }
}

/// Where a `Location` or a `Link` leads from `base`. Errors leave it out, since its signature is a
/// secret.
pub(crate) fn follow(base: &Uri, location: &str) -> Result<Uri, Fault> {
    let joined = join(base, location, STRAY).or_else(|| join(base, location, STRAY_OR_BRACKET));
    let url = joined.ok_or(Fault::Redirect("to something that is no URL"))?;
    if base.scheme_str() == Some("https") && url.scheme_str() != Some("https") {
        return Err(Fault::Redirect("from https to plain http"));
    }
    Ok(url)
}

fn join(base: &Uri, reference: &str, escaped: &'static AsciiSet) -> Option<Uri> {
    let base = utf8_percent_encode(&base.to_string(), escaped).to_string();
    let reference = utf8_percent_encode(reference, escaped).to_string();
    let base = UriAbsoluteStr::new(&base).ok()?;
    parse(&UriReferenceStr::new(&reference).ok()?.resolve_against(base).to_string())
}

/// The target of `rel="next"` in a `Link` header, such as `<a>; rel="prev", <b>; rel="next"`.
pub(crate) fn next_link(links: &str) -> Option<&str> {
    for link in links.split('<').skip(1) {
        let (target, parameters) = link.split_once('>')?;
        let mut relations = parameters.split([';', ',']).filter_map(|part| part.split_once('='));
        let is_next = |value: &str| value.split(['"', '\'', ' ']).any(|word| word == "next");
        if relations.any(|(name, value)| name.trim() == "rel" && is_next(value)) {
            return Some(target);
        }
    }
    None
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
            ("../z", "https://a.test/z"),
            ("?page=2", "https://a.test/x/y?page=2"),
            ("//b.test/z%2Fy?s=%2b~", "https://b.test/z%2Fy?s=%2b~"),
            ("https://[::1]:8/z", "https://[::1]:8/z"),
            ("/a b[1]", "https://a.test/a%20b%5B1%5D"),
        ];
        for (location, expected) in cases {
            assert_eq!(follow(&base, location).unwrap().to_string(), expected);
        }
        assert!(follow(&base, "http://a.test/z").is_err());
        assert!(follow(&base, "ftp://a.test/z").is_err());
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let of = |text| Origin::of(&parse(text).unwrap());
        assert_eq!(of("https://A.test:443/x"), of("https://a.test"));
        for other in
            ["http://a.test:443", "https://a.test:8", "https://cdn.a.test", "https://a.test@b.test"]
        {
            assert_ne!(of(other), of("https://a.test"));
        }
    }

    #[test]
    fn the_next_page_is_found_among_other_links() {
        assert_eq!(next_link(r#"</a>; rel="prev", </b?c=1,2>; rel="next""#), Some("/b?c=1,2"));
        assert_eq!(next_link("</b>;rel=next"), Some("/b"));
        assert_eq!(next_link(r#"</a?rel=next>; rel="prev"; title="next""#), None);
    }
}
