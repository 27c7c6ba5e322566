//! Which proxy a request goes through, by the variables that curl and Python read.
//!
//! ureq's own choice will not do: it takes the first variable that is set for every scheme, and
//! goes direct if that one is misspelt.

use std::net::IpAddr;

use ipnet::IpNet;
use tensorferry_store::{Error, Result};
use ureq::Proxy;

use super::url::Origin;

/// The proxy for `target`, or `None` to go direct. `variable` looks into the environment.
pub(super) fn choose(
    target: &Origin,
    variable: impl Fn(&str) -> Option<String>,
) -> Result<Option<Proxy>> {
    // The lower-case name wins, even when it is set to nothing.
    let setting = |name: &'static str| {
        let value = variable(name).or_else(|| variable(&name.to_uppercase()))?;
        Some((name, value.trim().to_owned())).filter(|(_, value)| !value.is_empty())
    };
    let exceptions = setting("no_proxy").unwrap_or_default().1.to_ascii_lowercase();
    if target.is_loopback() || exceptions.split([',', ' ']).any(|entry| exempts(entry, target)) {
        return Ok(None);
    }
    let own = if target.is_secure { "https_proxy" } else { "http_proxy" };
    let Some((name, url)) = setting(own).or_else(|| setting("all_proxy")) else {
        return Ok(None);
    };
    // As in huggingface_hub, a SOCKS 5 proxy looks the host up: this machine may be unable to.
    match Proxy::new(&url.replacen("socks5://", "socks5h://", 1)) {
        Ok(proxy) => Ok(Some(proxy)),
        // The value is left out, since it may hold a password.
        Err(_) => Err(Error::invalid(format!("`{name}` is not the URL of a proxy")).with_help(
            "write it as `http://host:port`, or with `https`, `socks4`, `socks4a` or `socks5`",
        )),
    }
}

/// Whether one entry of `no_proxy`, in lower case, covers `target`.
fn exempts(entry: &str, target: &Origin) -> bool {
    let entry = match entry.split_once("://") {
        None => entry,
        Some(("all", rest)) => rest,
        Some(("https", rest)) if target.is_secure => rest,
        Some(("http", rest)) if !target.is_secure => rest,
        Some(_) => return false,
    };
    let address = target.host.parse::<IpAddr>().ok();
    if let Ok(network) = entry.parse::<IpNet>() {
        return address.is_some_and(|address| network.contains(&address));
    }
    // Any other port stays part of the name, which then matches nothing.
    let name = match entry.strip_suffix(&format!(":{}", target.port)) {
        Some(name) if entry.parse::<IpAddr>().is_err() => name,
        _ => entry,
    };
    if name == "*" {
        return true;
    }
    if address.is_some() {
        return name.trim_matches(['[', ']']).parse().ok() == address;
    }
    let domain = name.trim_start_matches(['*', '.']);
    target.host == name || target.host.ends_with(&format!(".{domain}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::http::url;

    /// The host of the proxy for `url`, or `direct`.
    fn route(url: &str, variables: &[(&str, &str)]) -> Result<String> {
        let variable = |name: &str| Some(variables.iter().find(|it| it.0 == name)?.1.to_owned());
        Ok(match choose(&Origin::of(&url::parse(url).unwrap()).unwrap(), variable)? {
            Some(proxy) => proxy.host().to_owned(),
            None => "direct".to_owned(),
        })
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        let cases: [(&[_], _); 6] = [
            (&[("http_proxy", "p:1")], ["p", "direct"]),
            (&[("HTTPS_PROXY", "http://user:secret@p:1/")], ["direct", "p"]),
            (&[("ALL_PROXY", "socks5://all:1")], ["all", "all"]),
            (&[("all_proxy", "all:1"), ("https_proxy", "p:1")], ["all", "p"]),
            (&[("HTTPS_PROXY", "upper:1"), ("https_proxy", "lower:1")], ["direct", "lower"]),
            (&[("HTTPS_PROXY", "upper:1"), ("https_proxy", "")], ["direct", "direct"]),
        ];
        for (variables, expected) in cases {
            let routes = ["http://a.test", "https://a.test"].map(|url| route(url, variables));
            assert_eq!(routes.map(Result::unwrap), expected, "{variables:?}");
        }
    }

    #[test]
    fn no_proxy_matches_domains_ports_and_networks() {
        let cases = [
            ("*", "https://a.test", true),
            ("x.test, A.test", "https://a.test", true),
            ("a.test", "https://cdn.a.test", true),
            ("a.test", "https://nota.test", false),
            (".a.test", "https://cdn.a.test", true),
            (".a.test", "https://a.test", false),
            ("*.a.test", "https://cdn.a.test", true),
            ("a.test:443", "https://a.test", true),
            ("a.test:8", "https://a.test", false),
            ("http://a.test", "https://a.test", false),
            ("https://a.test", "https://a.test", true),
            ("192.0.2.0/24", "https://192.0.2.7", true),
            ("192.0.2.0/30", "https://192.0.2.7", false),
            ("2.7", "https://192.0.2.7", false),
            ("2001:db8::443", "https://[2001:db8::443]", true),
            ("[2001:db8::1]:8", "https://[2001:db8::1]:8", true),
            (",", "https://a.test", false),
            ("", "http://[::1]:8", true),
        ];
        for (entries, url, is_direct) in cases {
            let route = route(url, &[("all_proxy", "p:1"), ("NO_PROXY", entries)]).unwrap();
            assert_eq!(route == "direct", is_direct, "{entries} for {url}");
        }
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_never_bypassed() {
        let error = route("https://a.test", &[("all_proxy", "ftp://user:secret@p")]).unwrap_err();
        assert!(error.message().contains("all_proxy") && !error.to_string().contains("secret"));
    }
}
